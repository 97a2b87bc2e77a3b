"""Torch ops and the launch plans behind them."""
