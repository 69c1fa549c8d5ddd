"""The two ways of drafting: one depth a pass, and a whole block in one."""
