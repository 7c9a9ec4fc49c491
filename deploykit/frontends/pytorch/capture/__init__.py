"""Run the user's Python under torch.export, with its loops and branches kept as loops and branches.

torch.export follows one path through the code. So each of the user's functions is rewritten as it is called: its `for`,
`while` and `if` ask `runtime` what to do. On plain values they do what they always did. On a dynamic dimension or a
tensor's value, each part runs once or twice, and snapshots show what it does to the variables. That leaves markers in
the program, from which `translation` builds Scan, Loop and If.

Each folder builds on those before it: `rewriting`, `tracing`, `values`, `branching`, `python`, `bounding`,
`carrying`, `operators`.
"""
