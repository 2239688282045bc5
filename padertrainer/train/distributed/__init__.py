"""Training on several ranks: the strategies DDP and FSDP, and what the ranks agree on."""
