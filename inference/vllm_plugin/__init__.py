"""A stock vLLM verifies, while `foredraft serve` drafts ahead."""
