"""Backbones, objectives and transport, on plain vectors."""
