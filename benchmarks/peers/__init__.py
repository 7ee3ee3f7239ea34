"""The programs that Slotstream is compared with, each run in a process of its own."""
