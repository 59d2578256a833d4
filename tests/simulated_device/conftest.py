import sys

# The simulator changes torch for the whole process. scripts/test-simulated-device loads it as a plugin.
collect_ignore_glob = [] if "simulator" in sys.modules else ["test_*.py"]
