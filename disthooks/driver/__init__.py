"""Takes graphs through a registry's pipeline, and keeps a record of it."""
