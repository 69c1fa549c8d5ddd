"""`foredraft api` on loopback, through the openai client. Prefill and the clients' own work are on the clock.

    python benchmarks/endpoint.py one DRAFTER        one streaming client, beside `Engine`
    python benchmarks/endpoint.py clients DRAFTER    1 to 16 clients: auto, ar, and llama.cpp's server if it is given
    python benchmarks/endpoint.py soak DRAFTER       64 clients that come and go, and a speculator that is killed

What is compared takes turns, so that a machine's drift hits all alike.
"""

import argparse
import asyncio
import socket
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from random import Random
from time import perf_counter
from typing import Any, NamedTuple

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tabulate import tabulate

from foredraft.data.prompts.built_in import GENERAL_PROMPTS
from foredraft.inference.engine import Engine
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import cores
from foredraft.models.settings import TargetSettings

PROMPTS = [text for texts in zip(*GENERAL_PROMPTS.values(), strict=True) for text in texts]
CONTEXT, ROWS = 512, 16
PATIENCE = 900  # seconds, for a start or a request


class Server(NamedTuple):
    client: openai.AsyncOpenAI
    process: subprocess.Popen

    async def ask(self, prompt: str, length: int, hang_up_after: int | None = None, **own: Any) -> tuple[str, int]:
        """The answer's text and its number of tokens."""
        fields = {"model": "model", "messages": [{"role": "user", "content": prompt}], "max_tokens": length}
        fields |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}} | own
        pieces, tokens = [], 0
        async with await self.client.chat.completions.create(**fields) as chunks:
            async for chunk in chunks:
                pieces += [choice.delta.content or "" for choice in chunk.choices]
                tokens = chunk.usage.completion_tokens if chunk.usage else tokens
                if len(pieces) == hang_up_after:
                    break
        return "".join(pieces), tokens

    async def metric(self, name: str, *labels: str) -> float:
        text = await self.client.get(str(self.client.base_url.join("/metrics")), cast_to=str)
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return sum(each.value for each in samples if (each.name, *each.labels.values()) == (name, *labels))


@asynccontextmanager
async def started(command: list[str]) -> AsyncIterator[Server]:
    """`command` has {port} where that belongs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([word.replace("{port}", str(port)) for word in command], stdout=sys.stderr) as process:
        try:
            url = f"http://127.0.0.1:{port}/v1"
            async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0, timeout=PATIENCE) as client:
                server, deadline = Server(client, process), perf_counter() + PATIENCE
                while not await answers(server):
                    if process.poll() is not None or perf_counter() > deadline:
                        sys.exit(f"{command[0]} did not start")
                    await asyncio.sleep(1)
                yield server
        finally:
            process.terminate()


async def answers(server: Server) -> bool:
    with suppress(openai.APIConnectionError, openai.InternalServerError):
        return bool(await server.ask("Hello", 16))
    return False


def ours(arguments: argparse.Namespace, *keys: str, rows: int = ROWS) -> list[str]:
    api = ["api.address=127.0.0.1:{port}", "api.model=model", f"api.context={CONTEXT}", f"api.batch={rows}"]
    models = [f"checkpoint={arguments.checkpoint}", f"target.compile={arguments.compile}"]
    return [sys.executable, "-m", "foredraft", "api", *models, *api, *keys]


async def one(arguments: argparse.Namespace) -> None:
    tokens, seconds = Counter[str](), defaultdict[str, float](float)
    async with started(ours(arguments)) as server:
        with Engine(arguments.checkpoint, target=TargetSettings(compile=arguments.compile)) as engine:
            engine.generate(["Hello"], max_new_tokens=16)
            print(f"Engine decodes in {engine.plan(engine.settings).settings.mode}")
            for prompt in PROMPTS[: arguments.requests or 16]:
                start = perf_counter()
                tokens["Engine"] += len(engine.generate([prompt], max_new_tokens=arguments.tokens)[0].tokens)
                between = perf_counter()
                tokens["endpoint"] += (await server.ask(prompt, arguments.tokens))[1]
                seconds["Engine"] += between - start
                seconds["endpoint"] += perf_counter() - between
    speeds = {name: tokens[name] / seconds[name] for name in tokens}
    rows = [[name, tokens[name], speed, speed / speeds["Engine"]] for name, speed in speeds.items()]
    print(tabulate(rows, ["", "tokens", "tokens a second", "over Engine"], floatfmt=".2f"))


async def clients(arguments: argparse.Namespace) -> None:
    most = max(arguments.clients)
    commands = {mode: ours(arguments, f"decode.mode={mode}", rows=most) for mode in ("auto", "ar")}
    for path in arguments.gguf:
        sizes = ["--parallel", most, "--ctx-size", most * CONTEXT, "--threads", len(cores())]
        place = ["--host", "127.0.0.1", "--port", "{port}", "--log-disable"]
        commands[f"llama.cpp {path}"] = [arguments.llama_server, "--model", path, *map(str, sizes), *place]
    async with AsyncExitStack() as stack:
        servers = {name: await stack.enter_async_context(started(command)) for name, command in commands.items()}
        rows = []
        for count in arguments.clients:
            tokens, seconds = Counter[str](), defaultdict[str, float](float)
            for turn in range(arguments.requests or max(16 // count, 2)):
                prompts = [PROMPTS[(turn * count + client) % len(PROMPTS)] for client in range(count)]
                for name, server in servers.items():
                    start = perf_counter()
                    replies = await asyncio.gather(*(server.ask(prompt, arguments.tokens) for prompt in prompts))
                    seconds[name] += perf_counter() - start
                    tokens[name] += sum(length for _, length in replies)
            speeds = {name: tokens[name] / seconds[name] for name in servers}
            rows.append([count, speeds["auto"] / speeds["ar"], *speeds.values()])
    print(tabulate(rows, ["clients", "auto over ar", *servers], floatfmt=".2f"))


async def soak(arguments: argparse.Namespace) -> None:
    random, count = Random(0), arguments.requests or 48
    cases = []
    plain, target = DecodeSettings("ar", dtype="float32"), TargetSettings(compile=arguments.compile)
    with Engine(arguments.checkpoint, plain, target) as engine:
        for seed in range(count):
            prompt, length = PROMPTS[seed % len(PROMPTS)], random.randint(1, arguments.tokens)
            own = {"temperature": random.choice([0, 0.7, 1]), "top_p": random.choice([0.9, 1]), "seed": seed}
            cases.append((prompt, length, own, engine.text(*engine.generate([prompt], max_new_tokens=length, **own))))
    outcomes, samples = Counter[str](), []

    async def client(server: Server, random: Random, until: float) -> None:
        while perf_counter() < until:
            prompt, length, own, alone = random.choice(cases)
            if random.random() < 0.2:  # in the queue, or in the middle of its answer
                chunks, seconds = random.randint(1, 8), random.uniform(0, 60)
                with suppress(TimeoutError):
                    await asyncio.wait_for(server.ask(prompt, length, chunks, **own), seconds)
                outcomes["hung up"] += 1
            else:
                text, _ = await server.ask(prompt, length, **own)
                outcomes["equal to its answer alone" if text == alone else "DIFFERENT"] += 1

    async def watch(server: Server) -> None:
        parent = psutil.Process(server.process.pid)
        for tenth in range(1, 11):
            await asyncio.sleep(arguments.seconds / 10)
            (worker,) = [child for child in parent.children() if "transport.worker" in " ".join(child.cmdline())]
            hits = await server.metric("foredraft_rounds_total", "hit")
            megabytes = [each.memory_info().rss / 1e6 for each in (parent, worker)]
            samples.append([tenth * arguments.seconds / 10, *megabytes, worker.pid, hits, outcomes.total()])
            if tenth == 3:
                worker.kill()

    async with started(ours(arguments, "decode.mode=ssd", "decode.dtype=float32")) as server:
        until = perf_counter() + arguments.seconds
        await asyncio.gather(watch(server), *(client(server, Random(n), until) for n in range(max(arguments.clients))))
        await asyncio.sleep(3)
        left = await server.metric("foredraft_running_requests") + await server.metric("foredraft_waiting_requests")
    print(tabulate(samples, ["seconds", "server MB", "speculator MB", "its pid", "hits", "requests"], floatfmt=".0f"))
    print(f"{dict(outcomes)}; left in the server: {left:.0f}; exit status after SIGTERM: {server.process.returncode}")
    if outcomes["DIFFERENT"] or left or server.process.returncode:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["one", "clients", "soak"])
    parser.add_argument("checkpoint")
    parser.add_argument("--tokens", type=int, default=96, help="the most in an answer")
    parser.add_argument("--requests", type=int, help="of each client; in the soak, how many different ones")
    parser.add_argument("--clients", type=int, nargs="+")
    parser.add_argument("--seconds", type=float, default=600, help="of the soak")
    parser.add_argument("--no-compile", dest="compile", action="store_false")
    parser.add_argument("--llama-server", default="llama-server", metavar="PROGRAM")
    parser.add_argument("--gguf", nargs="+", default=[], metavar="FILE", help="the target, for llama.cpp")
    arguments = parser.parse_args()
    arguments.clients = arguments.clients or ([64] if arguments.measure == "soak" else [1, 2, 4, 8, 16])
    asyncio.run({"one": one, "clients": clients, "soak": soak}[arguments.measure](arguments))


if __name__ == "__main__":
    main()
