"""One `torch.library` op for each primitive: its schema, argument checks, fake and gradient."""
