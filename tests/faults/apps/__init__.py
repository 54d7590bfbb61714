"""Apps for `workerkit run`. Variables that start with FAULTS_ tell them what to do."""

import json
import os

QUEUE = os.environ.get("FAULTS_QUEUE", "unset")  # tests import the apps for their constants


def note(*fields):
    """Add a line to FAULTS_NOTES, in one write that outlives the process."""
    with open(os.environ["FAULTS_NOTES"], "ab", buffering=0) as notes:
        notes.write(json.dumps(fields).encode() + b"\n")
