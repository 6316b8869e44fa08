"""Other libraries' private names: one module for each library, and nowhere else.

A release of that library may change them without warning. tests/quick/utils/test_compat.py then says which one.
"""
