"""The drafter's side of a round: drafts, copies from the text, and under ssd the branches drafted ahead."""
