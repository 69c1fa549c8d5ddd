"""Requests that come and go while the loop runs: the calls of an `Engine`, and the OpenAI endpoint over them."""
