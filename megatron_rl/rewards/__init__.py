"""Rewards score a finished episode."""
