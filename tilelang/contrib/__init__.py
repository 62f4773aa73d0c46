"""Helpers for outside toolchains."""
