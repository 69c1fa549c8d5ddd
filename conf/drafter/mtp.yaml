# DeepSeek's module. It shares the target's whole head.
kind: mtp
vocabulary: null
