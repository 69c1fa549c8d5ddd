"""CUDA graphs without a GPU."""

from foredraft.inference.runtime import cuda_graphs


class Recorder:
    """A replay runs the recorded closure. So, as on a GPU, it sees nothing new but its static inputs."""

    def __init__(self, device):
        pass

    @staticmethod
    def works_on(device):
        return True

    def record(self, work):
        return work

    def release(self):
        pass


def emulate(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "Recorder", Recorder)
