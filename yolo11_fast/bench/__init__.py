"""Timing, results, tables and plots."""
