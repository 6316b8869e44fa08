"""Sync methods: how the replicas keep their weights together."""
