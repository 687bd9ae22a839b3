"""The edges: one folder per vendor, behind the contract in base.py and listed in table.py."""
