"""A subscription's life. A message travels through these files in this order:

intake        receives it, at the `pace` of the handlers
ledger        holds its place and renews its lease
ordering      lets it through in its turn, if the queue has a `sequence`
dispatch      puts it in a `call`, with others from the `batcher` or alone by `isolation`
tasks|threads give the call to the `executor`, which runs the `handler`
results       has the policy turn what came of it into a verdict
ledger        settles it
"""
