"""Turns results into the terminal table and the report files."""
