"""CUDA habits."""
