"""The soak: waves of clients against a server whose processes are killed and frozen, checked against a quiet one."""
