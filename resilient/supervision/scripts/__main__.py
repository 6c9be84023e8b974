"""`python -m resilient.supervision.scripts ROLE FILES [-m] SCRIPT ...` is a rank, or the server that forks them."""

import sys

from resilient.supervision.scripts import forking, rank

role, files, *command = sys.argv[1:]
descriptors = [int(number) for number in files.split(",")]
if role == forking.SERVER:
    descriptors = forking.serve(*descriptors)
rank.run(command, *descriptors)
