"""The ES module, used from node as an app would use it."""

import json
import textwrap

import numpy as np
import pytest

import deploykit
from tests.artifact import subjects
from tests.artifact.subjects import LIMIT, expected, tagger_inputs, tool

PRELUDE = """
const plain = (outputs) => Object.fromEntries(Object.entries(outputs).map(([name, { data, dims }]) => [name, { data: [...data], dims }]));
const give = (value) => console.log(JSON.stringify(value));
const failure = (work) => { try { work(); } catch (error) { return error instanceof Error && error.message; } };
"""  # noqa: E501


def tensors(arrays):
    return {name: {"data": x.ravel().tolist(), "dims": x.shape} for name, x in arrays.items()}


def arrays(given):
    return {name: np.float32(x["data"]).reshape(x["dims"]) for name, x in given.items()}


def node(artifact, script, *options, **constants):
    (module,) = (artifact / "js").glob("*.js")
    head = f"import {{ load, loadSync }} from {json.dumps(module.as_uri())};\nconst model = await load();\n"
    head += "".join(f"const {name} = {json.dumps(value)};\n" for name, value in constants.items())
    text = head + PRELUDE + textwrap.dedent(script)
    return json.loads(tool("node", *options, "--input-type=module", input=text.encode()))


@pytest.fixture(scope="module")
def tagger(tagger_for):
    return tagger_for("wasm32")


def test_verify_and_bench_work_through_node(tagger_for):
    verification = deploykit.verify(artifact := tagger_for("wasm32", int8=True))
    assert verification.accuracy.snr > 25 and "under node" in str(verification.place)
    result = deploykit.bench(artifact, seconds=0.01, profile=True)
    assert result.speed.deploykit.calls > 0 and result.speed.onnxruntime is None and result.memory.workspace > 0


def test_the_wasm_imports_nothing_and_has_no_relaxed_simd(tagger):
    script = "give(WebAssembly.Module.imports(new WebAssembly.Module((await import('node:fs')).readFileSync(file))));"
    assert node(tagger, script, file=str(tagger / "js/tagger.wasm")) == []
    code = tool("llvm-objdump-19", "-d", "--mattr=+simd128,+relaxed-simd", tagger / "js/tagger.wasm")
    assert "f32x4.mul" in code and "relaxed" not in code


def test_streams_keep_their_own_state(tagger, tagger_file):
    calls = [tagger_inputs(5), tagger_inputs(LIMIT, 1), tagger_inputs(1, 2)]
    script = """
        const [a, b] = [model.stream(), model.stream()], first = a.step(calls[0]), saved = a.save();
        const alone = model.run(calls[1]);
        b.step(calls[2]);
        const rest = [a.step(calls[1]), a.step(calls[2])];
        b.restore(saved);
        a.reset();
        give([first, ...rest, alone, b.step(calls[1]), a.step(calls[0])].map(plain));"""
    got = [arrays(each) for each in node(tagger, script, calls=list(map(tensors, calls)))]
    in_turn = expected(tagger_file, calls)
    subjects.assert_close(got, [*in_turn, *expected(tagger_file, calls[1:2]), in_turn[1], in_turn[0]])


def test_a_bad_input_is_named_and_leaves_the_state(tagger):
    script = """
        const stream = model.stream(), before = [...stream.save()].join(), change = (more) => () => stream.step({ ...good, ...more });
        const messages = [
            change({ x: undefined }), change({ extra: good.x }), change({ x: good.x.data }), change({ x: { ...good.x, dims: [3, 1, 5] } }),
            change({ x: { ...good.x, data: [1] } }), change({ tokens: { ...good.tokens, data: [1, 0.5] } }),
            change({ tokens: { ...good.tokens, data: [1, 99] } }), change(long), () => stream.step(good, { y: { data: new Float32Array(1) } }),
            () => stream.restore([1]), () => model.run(), () => loadSync(new Uint8Array([0, 97, 115, 109, 1, 0, 0, 0])),
        ].map(failure);
        give([messages, before === [...stream.save()].join()]);"""  # noqa: E501
    messages, unchanged = node(tagger, script, good=tensors(tagger_inputs(2)), long=tensors(tagger_inputs(LIMIT + 1)))
    wanted = [
        'the inputs are ["tokens","x","lens"]',
        '"extra"',
        'input "x" must be a tensor',
        'input "x" must have the dims [T = 2, 1, 5], and has [3, 1, 5]',
        'input "x" has 1 values',
        'input "tokens" must be int64, and has the value 0.5',
        "a token, index or sequence length is out of range",
        f"T is {LIMIT + 1}, and must be from 1 to {LIMIT}",
        'output "y" needs { data } with a Float32Array of at least 38 values',
        "and this has 1",
        "inputs go in an object",
        "from different builds",
    ]
    assert unchanged and [part for part, message in zip(wanted, messages, strict=True) if part not in message] == []


def test_a_step_into_given_outputs_allocates_nothing(tagger):
    script = """
        const { getHeapSpaceStatistics } = await import("node:v8");
        const young = () => getHeapSpaceStatistics().find((space) => space.space_name === "new_space").space_used_size;
        const typed = (name, Type, convert) => ({ ...good[name], data: Type.from(good[name].data, convert) });
        const inputs = { tokens: typed("tokens", BigInt64Array, BigInt), x: typed("x", Float32Array), lens: typed("lens", Int32Array) };
        const stream = model.stream(), outputs = { y: { data: new Float32Array(19) } };
        const bytesFor = (step) => {
            for (let i = 0; i < 20000; i++) step();
            gc();
            const before = young();
            for (let i = 0; i < 10000; i++) step();
            return (young() - before) / 10000;
        };
        give([bytesFor(() => stream.step(inputs, outputs)), bytesFor(() => stream.step(inputs)), outputs.y.dims]);"""  # noqa: E501
    options = ["--expose-gc", "--min-semi-space-size=64", "--single-threaded"]
    given, fresh, dims = node(tagger, script, *options, good=tensors(tagger_inputs(1)))
    assert given < 2 and fresh > 50 and dims == [1, 1, 1, 19]


def test_run_takes_a_whole_stream_and_flushes_it(tmp_path):
    text = "g (float[2, 3, T] x) => (float[2, 4, T] y) { y = Conv<pads = [2, 2]>(x, w) }"
    source = subjects.save(subjects.with_weights(text, w=(4, 3, 5)), tmp_path / "conv.onnx")
    streamed = deploykit.export(source, tmp_path / "streamed.onnx", stream="T", limit={"T": 8}).path
    artifact = deploykit.compile(streamed, tmp_path / "out", target="wasm32").artifact
    x = {"x": np.random.default_rng(0).standard_normal((2, 3, 21), np.float32)}
    subjects.assert_close([arrays(node(artifact, "give(plain(model.run(x)));", x=tensors(x)))], expected(source, [x]))
    assert deploykit.verify(artifact).passed


def test_an_output_whose_length_only_the_call_tells(tmp_path):
    model = subjects.save(subjects.head(), tmp_path / "head.onnx", **subjects.HEAD_METADATA)
    artifact = deploykit.compile(model, tmp_path / "out", target="wasm32").artifact
    calls = [
        {"x": np.float32(np.arange(3 * rows).reshape(rows, 3)), "count": np.int64([n])}
        for rows, n in ((4, 3), (4, 1), (0, 2))
    ]
    got = node(artifact, "give(calls.map((call) => plain(model.run(call))));", calls=list(map(tensors, calls)))
    subjects.assert_close(list(map(arrays, got)), expected(model, calls))


def test_typescript_accepts_a_right_call_and_no_wrong_one(tagger, tmp_path):
    (tmp_path / "app.mts").write_text(f"""
        import {{ load }} from {json.dumps(str(tagger / "js/tagger.js"))};
        const model = await load(), some = {{ data: [1], dims: [1] }};
        const y: Float32Array = model.stream().step({{ tokens: some, x: some, lens: some }}).y.data;
        // @ts-expect-error
        model.run({{ x: some }});""")
    tool("tsc", "--strict", "--noEmit", "--module", "nodenext", "--target", "es2022", "app.mts", cwd=tmp_path)
