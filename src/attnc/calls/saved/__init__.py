"""Kernels on disk: `manifest.json`, an object file and a C header."""
