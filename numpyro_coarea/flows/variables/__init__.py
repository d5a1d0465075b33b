"""The sites that a flow draws and reads, as its two flat vectors."""
