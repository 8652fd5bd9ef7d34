"""The back end in torch alone, which is the other's reference."""
