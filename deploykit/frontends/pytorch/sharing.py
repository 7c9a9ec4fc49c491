"""A decoder's parts are exported one by one, so only their arguments can pass between them."""

from dataclasses import replace

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.graphs import graph_of
from deploykit.frontends.pytorch.wrappers import ReadingFirst
from deploykit.frontends.source import Source

_ADVICE = "Return that value, and take it as a parameter."


def refuse_shared_variables(writer: Source, reader: Source) -> None:
    """Such as an attribute in which the encoder leaves its context. The reader's graph would hold an old value."""
    if not (writer.captured and writer.captured.writes and reader.captured):
        return
    written, read = writer.captured.request, reader.captured.request
    writers, readers = (
        {x.name: f"{index}/{x.name}" for x in each.inputs} for index, each in enumerate((written, read))
    )
    inputs = [replace(x, name=writers[x.name]) for x in written.inputs]
    inputs += [replace(x, name=readers[x.name]) for x in read.inputs]
    call = ReadingFirst(written.call, read.call).as_call([x.name for x in inputs], writers=writers, readers=readers)
    example, limits = written.example | read.example, written.limits | read.limits
    whose = f"`{written.call.method}`"
    try:
        graph = graph_of(replace(read, call=call, inputs=inputs, example=example, limits=limits, stream=written.stream))
    except DeploykitError as cause:
        raise DeploykitError(f"it cannot use what {whose} leaves in the module. {_ADVICE} ({cause})") from cause
    names = [state.name.removeprefix("model.") for state in graph.states]
    if shared := [name for name in names if name not in (*writer.kept, *reader.kept)]:
        raise DeploykitError(f"it reads `{shared[0].removesuffix('.case')}`, which {whose} writes. {_ADVICE}")
