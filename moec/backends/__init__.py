"""Emitters, builders and launchers. Only these import Triton or TVM, and lazily."""
