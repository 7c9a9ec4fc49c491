"""Run the user's Python under torch.export, with its loops and branches kept as loops and branches.

torch.export follows one path through the code. So each of the user's functions is rewritten as it is called
(`rewriting`): its `for`, `while` and `if` ask `runtime` what to do. On plain values they do what they always did. On a
dynamic dimension or a tensor's value, `loops` and `branches` run each part once or twice and see what it does to the
`variables`. They leave markers in the program (`recording`), from which `translation` builds Scan, Loop and If.
"""
