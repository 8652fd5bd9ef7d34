"""How a TorchX component becomes a request to its scheduler."""
