"""The server as its clients see it: real HTTP, on loopback."""

import base64
import gzip
import http.client
import io
import json
import math
import socket
import struct
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import offramp
from offramp.images.reading import read_image
from offramp.server import batching
from offramp.server.app import create_app
from offramp.server.connections import create_server
from offramp.server.limits import Limits

INFER = "/v2/models/tiny/infer"
PATIENCE = 30  # seconds; only a failing test waits this long


class Client:
    def __init__(self, port):
        self.port = port

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE))

    def send(self, path, body=None, headers=None):
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            content = response.read()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(content) if is_json else content

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return next((s.value for s in samples if (s.name, s.labels) == (name, labels)), None)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.005)


def start(stack, model, audited=0, **limits):
    server = create_server(create_app(model, "tiny", Limits(**limits), audited), Limits(**limits))
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    client = Client(listener.getsockname()[1])
    thread.start()
    stack.callback(thread.join, PATIENCE)
    stack.callback(setattr, server, "should_exit", True)
    return client


@pytest.fixture(scope="module")
def client(model):
    with ExitStack() as stack:
        yield start(stack, model, body_bytes=2**20, queue=32, pixels=10**6)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda model, **limits: start(stack, model, **limits)


@pytest.fixture
def triton_client(client):
    with triton.InferenceServerClient(f"127.0.0.1:{client.port}") as opened:
        yield opened


@pytest.fixture(scope="module")
def files(held_out_paths):
    return [path.read_bytes() for path in held_out_paths]


@pytest.fixture(scope="module")
def by_exit(model, files):
    return {model.predict(file).exit: file for file in files}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as threads:
        yield threads


class Gates:
    """A model whose stages a test can hold shut, or make fail on one image."""

    def __init__(self, folder):
        self.model = offramp.load(folder, device="cpu", threads=1)
        self.open = [threading.Event() for _ in self.model.stages]
        self.reached = threading.Event()
        self.poison = None
        executor, run = self.model._executor, self.model._executor.run

        def gated(stage, rows, *rest):
            self.reached.set()
            self.open[stage].wait(PATIENCE)
            output = run(stage, rows, *rest)
            if any(np.array_equal(row, self.poison) for row in rows):
                output.scores[:] = np.nan
            return output

        executor.run = gated

    def open_all(self):
        for gate in self.open:
            gate.set()


@pytest.fixture
def gates(model_folder, serve, pool):  # torn down before those two, which wait for answers
    gates = Gates(model_folder)
    yield gates
    gates.open_all()


def queue_behind_another(client, gates, pool, blocker, files):
    """Post files while the first stage is busy, so that they form the next batch."""
    pool.submit(client.send, "/predict", blocker)
    gates.reached.wait(PATIENCE)
    responses = [pool.submit(client.send, "/predict", file) for file in files]
    wait_until(lambda: client.metric("offramp_queued_images") == len(files) + 1)
    # The one decoding thread works in order, so when this is refused the others are decoded.
    assert client.send("/predict", b"no picture")[0] == 400
    return responses


def answer_of(model, image):
    return 200, pytest.approx(model.predict(image).as_dict(), abs=1e-5)


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


def tensor(array, datatype, binary=True):
    return triton.InferInput("image", array.shape, datatype).set_data_from_numpy(array, binary)


def request(shape=(1, 1, 1, 3), datatype="UINT8", data=(1, 2, 3), name="image", **rest):
    inputs = [{"name": name, "shape": shape, "datatype": datatype, "data": data}]
    return json.dumps({"inputs": inputs, **rest})


def check_result(result, expected):
    def text(name):
        return np.vectorize(lambda x: x.decode() if isinstance(x, bytes) else x)(
            result.as_numpy(name)
        )

    assert text("label").tolist() == [each.label for each in expected]
    assert result.as_numpy("exit").tolist() == [each.exit for each in expected]
    assert text("top_labels").tolist() == [list(dict(each.top_k)) for each in expected]
    ranked = np.array([list(dict(each.top_k).values()) for each in expected])
    assert result.as_numpy("top_probabilities") == pytest.approx(ranked, abs=1e-5)
    assert result.as_numpy("probability") == pytest.approx(ranked[:, 0], abs=1e-5)


def test_triton_client_reads_health_and_metadata(triton_client, client):
    assert triton_client.is_server_live() and triton_client.is_server_ready()
    assert triton_client.is_model_ready("tiny") and triton_client.is_model_ready("tiny", "1")
    assert not triton_client.is_model_ready("other")
    assert not triton_client.is_model_ready("tiny", "2")
    assert triton_client.get_server_metadata()["extensions"][0] == "binary_tensor_data"
    assert client.send("/v2/") == client.send("/v2")
    metadata = triton_client.get_model_metadata("tiny")
    assert metadata["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [-1]}]
    outputs = client.send(INFER, request())[1]["outputs"]
    assert metadata["outputs"] == [
        {"name": each["name"], "datatype": each["datatype"], "shape": [-1] * len(each["shape"])}
        for each in outputs
    ]


@pytest.mark.parametrize(
    ("compression", "shape"), [(None, [-1]), ("gzip", [-1, 1]), ("deflate", [-1])]
)
def test_triton_client_sends_files(triton_client, model, files, compression, shape):
    image = tensor(np.array(files[::5], object).reshape(shape), "BYTES")
    result = triton_client.infer(
        "tiny",
        [image],
        model_version="1",
        request_id="é-7",
        parameters={"top_k": 2},
        request_compression_algorithm=compression,
    )
    assert result.get_response()["id"] == "é-7"
    check_result(result, [model.predict(file, 2) for file in files[::5]])


@pytest.mark.parametrize("binary", [True, False])
def test_triton_client_sends_pixels_of_any_size(triton_client, model, files, binary):
    pixels = np.stack([read_image(file, (40, 70)) for file in files[::40]])
    outputs = [
        triton.InferRequestedOutput(name, binary_data=(index % 2 == 0) == binary)
        for index, name in enumerate(
            ["top_probabilities", "top_labels", "exit", "probability", "label"]
        )
    ]
    image = tensor(pixels, "UINT8", binary)
    result = triton_client.infer("tiny", [image], outputs=outputs, parameters={"top_k": 99})
    check_result(result, [model.predict(each, 99) for each in pixels])


def test_json_may_be_flat_nested_or_base64(client, model, files):
    pixels = read_image(files[0], (20, 30))[np.newaxis]
    encoded = base64.b64encode(png(pixels[0])).decode()
    probability = pytest.approx(model.predict(pixels[0]).probability, abs=1e-5)
    for shape, datatype, data in [
        (pixels.shape, "UINT8", pixels.ravel().tolist()),
        (pixels.shape, "UINT8", pixels.tolist()),
        ([1], "BYTES", [encoded]),
        ([1, 1], "BYTES", [[encoded]]),
    ]:
        body = request(shape, datatype, data, outputs=[{"name": "probability"}])
        assert client.send(INFER, body)[1]["outputs"] == [
            {"name": "probability", "datatype": "FP32", "shape": [1], "data": [probability]}
        ]


def test_class_names_need_not_be_ascii(serve, model_folder, files):
    model = offramp.load(model_folder, device="cpu")
    model.classes = ("café", "猫", "🐈")
    with triton.InferenceServerClient(f"127.0.0.1:{serve(model).port}") as client:
        image = tensor(np.array(files[::40], object), "BYTES")
        result = client.infer("tiny", [image], parameters={"top_k": 3})
    check_result(result, [model.predict(file, 3) for file in files[::40]])


def test_uploads_are_prepared_as_predict_prepares_them(client, model):
    red = np.full((30, 50, 3), (255, 0, 0), np.uint8)
    checkerboard = (np.indices((600, 1000)).sum(0) % 2 * 255).astype(np.uint8)
    for file in map(png, [red, checkerboard]):
        assert client.send("/predict", file) == answer_of(model, file)
        assert client.send("/predict?top_k=2", file)[1] == model.predict(file, 2).as_dict()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("", "no inference request"),
        (b"\x89PNG", "goes to /predict"),
        ('{"inputs": [{"data": ' + "[" * 100_000, "no inference request"),
        ('{"inputs": []}', "exactly one input"),
        (request(name="x"), "named 'image'"),
        (request(datatype="FP32"), "datatype"),
        (request(shape=[0, 1, 1, 3]), "shape"),
        (request(shape=[1, -1, 1, 3]), "shape"),
        (request(shape=[1, 3, 1, 1]), "height, width, 3"),
        (request(shape=[1, 2**30, 2**30, 3]), "elements"),
        (request(data=None), "either data or"),
        (request(data=[1, 2]), "3 elements"),
        (request(data=[1, 2, 0.5]), "type int"),
        (request(data=[1, 2, 256]), "0 to 255"),
        (request(data=[[[[1, 2]]]]), "not nested as"),
        (request([1, 2], "BYTES", ["", ""]), "[images]"),
        (request([1], "BYTES", [7]), "type str"),
        (request(outputs=[{"name": "logits"}]), "not 'logits'"),
        (request(outputs=[{"name": "label", "parameters": {"classification": 2}}]), "top_k"),
        (request(parameters={"top_k": 0}), "top_k"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_malformed_request_is_explained(client, body, message):
    status, answer = client.send(INFER, body)
    assert status == 400 and message in answer["error"]


@pytest.mark.parametrize(
    ("datatype", "declared", "binary", "split", "message"),
    [
        ("UINT8", 3, b"abcd", None, "4 bytes follow the JSON, which declares 3"),
        ("UINT8", 4, b"abcd", None, "needs 3 bytes, not 4"),
        ("UINT8", 3, b"abc", "9999", "Header-Content-Length must be"),
        ("UINT8", 3, b"abc", "many", "no inference request"),
        ("BYTES", 5, b"\x09\0\0\0a", None, "runs past the end"),
        ("BYTES", 8, bytes(8), None, "exactly 1 BYTES"),
        ("BYTES", 0, b"", None, "exactly 1 BYTES"),
    ],
)
def test_binary_sizes_must_add_up(client, datatype, declared, binary, split, message):
    shape = [1] if datatype == "BYTES" else [1, 1, 1, 3]
    image = {"name": "image", "shape": shape, "datatype": datatype}
    head = json.dumps({"inputs": [{**image, "parameters": {"binary_data_size": declared}}]})
    headers = {"Inference-Header-Content-Length": split or len(head)}
    status, answer = client.send(INFER, head.encode() + binary, headers)
    assert status == 400 and message in answer["error"]


def test_other_mistakes_get_their_status_and_a_json_error(client, files):
    form = b'--x\r\nContent-Disposition: form-data; name="image"\r\n\r\ncell.png\r\n--x--\r\n'
    as_form = {"Content-Type": "multipart/form-data; boundary=x"}
    gzipped = {"Content-Encoding": "gzip"}
    for expected, message, *sent in [
        (404, "Not Found", "/nowhere"),
        (404, "'tiny'", "/v2/models/other/infer", request()),
        (405, "Not Allowed", "/predict"),
        (400, "empty", "/predict", b""),
        (400, "top_k", "/predict?top_k=-1", files[0]),
        (400, "image=@FILE", "/predict", form, as_form),
        (400, "multipart", "/predict", b"no form", as_form),
        (400, "not valid gzip", "/predict", files[0], gzipped),
        (400, "ends early", "/predict", gzip.compress(files[0])[:-4], gzipped),
        (400, "follows the end", "/predict", gzip.compress(files[0]) + b"x", gzipped),
        (415, "gzip or deflate", "/predict", files[0], {"Content-Encoding": "br"}),
    ]:
        status, answer = client.send(*sent)
        assert status == expected and message in answer["error"]


def test_a_path_or_url_is_never_opened(client, held_out_paths):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for name in (str(held_out_paths[0]), f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"):
            assert client.send("/predict", name)[0] == 400
            for text in (name, base64.b64encode(name.encode()).decode()):
                assert client.send(INFER, request([1], "BYTES", [text]))[0] == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_too_much_is_refused_with_413(client):
    over = bytes(2**20 + 1)
    for message, *sent in [
        ("--max-body-mb", "/predict", b"", {"Content-Length": 2**40}),
        ("--max-body-mb", "/predict", iter([over])),  # chunked, so no length is declared
        ("--max-body-mb", "/predict", zlib.compress(over), {"Content-Encoding": "deflate"}),
        ("1,001,000 pixels", "/predict", png(np.zeros((1001, 1000), np.uint8))),
        ("at most 32 images", INFER, request([33], "BYTES", [""] * 33)),
    ]:
        status, answer = client.send(*sent)
        assert status == 413 and message in answer["error"]
    assert client.send("/predict", over[1:])[0] == 400  # within the limit, though no picture


def test_a_bad_image_among_several_is_named(triton_client, files):
    image = tensor(np.array([files[0], files[1][:200], files[2]], object), "BYTES")
    with pytest.raises(triton.InferenceServerException, match=r"image\[1\]: .*truncated"):
        triton_client.infer("tiny", [image])


def test_concurrent_clients_get_their_own_answers_and_are_counted(serve, model, files, pool):
    client = serve(model)
    assert math.isnan(client.metric("offramp_exit_share", exit="1"))
    bodies = [body for file in files for body in (file, file[:200])]
    responses = list(pool.map(lambda body: client.send("/predict", body), bodies))
    assert responses[::2] == [answer_of(model, file) for file in files]
    assert {status for status, _ in responses[1::2]} == {400}

    exits = Counter(answer["exit"] for _, answer in responses[::2])
    for stage in model.stages:
        label, count = {"exit": str(stage.stage)}, exits[stage.stage]
        assert client.metric("offramp_images_total", **label) == count
        assert client.metric("offramp_image_seconds_count", **label) == count
        assert client.metric("offramp_exit_share", **label) == count / len(files)
        assert client.metric("offramp_calibrated_exit_share", **label) == stage.share
    for status in ("200", "400"):
        assert client.metric("offramp_requests_total", status=status) == len(files)
    assert client.metric("offramp_request_seconds_count") == len(files)
    assert client.metric("offramp_queued_images") == 0


def test_an_early_answer_does_not_wait_for_its_batch(serve, gates, pool, model, by_exit):
    client = serve(gates.model)
    deep, early = queue_behind_another(client, gates, pool, by_exit[1], [by_exit[3], by_exit[1]])
    gates.open[0].set()
    assert early.result(PATIENCE / 2) == answer_of(model, by_exit[1])
    assert not deep.done()
    gates.open_all()
    assert deep.result() == answer_of(model, by_exit[3])
    batches = [client.metric(f"offramp_batch_size_{part}") for part in ("count", "sum")]
    assert batches == [2, 3]  # the lone request started alone, and these two went together


def test_an_image_that_breaks_a_stage_fails_alone(serve, gates, pool, model, files):
    client = serve(gates.model)
    gates.poison = read_image(files[2], model.recipe.size, model.recipe.fit)
    responses = queue_behind_another(client, gates, pool, files[0], files[1:4])
    gates.open_all()
    before, poisoned, after = (response.result() for response in responses)
    assert (before, after) == (answer_of(model, files[1]), answer_of(model, files[3]))
    assert poisoned[0] == 500
    assert client.send("/predict", files[0]) == answer_of(model, files[0])


@pytest.mark.parametrize(("limit", "room"), [("queue", 3), ("body_bytes", 8)])
def test_a_full_server_says_503_and_recovers(serve, gates, pool, files, limit, room):
    client = serve(gates.model, **{limit: room if limit == "queue" else len(files[0])})
    accepted = [pool.submit(client.send, "/predict", files[0]) for _ in range(room)]
    wait_until(lambda: client.metric("offramp_queued_images") == room)
    assert client.send("/predict", files[0]) == (503, {"error": "The server is full. Try again."})
    assert client.send("/v2/health/live")[0] == 200
    gates.open_all()
    assert [response.result()[0] for response in accepted] == [200] * room
    assert client.send("/predict", files[0])[0] == 200


def test_unfinished_uploads_give_their_room_back(serve, model, files):
    client = serve(model, body_bytes=len(files[0]), transfer_seconds=0.5)
    headers = {"Content-Length": len(files[0])}
    assert client.send("/predict", files[0][:-1], headers)[0] == 408
    for count in range(1, 10):
        with client.connect() as connection:
            connection.request("POST", "/predict", files[0][:-1], headers)
        wait_until(lambda n=count: client.metric("offramp_requests_total", status="499") == n)
    assert client.send("/predict", files[0])[0] == 200


def test_large_images_take_turns_to_be_decoded(model_folder, monkeypatch):
    decoding, peaks, pair = [], [], threading.Barrier(2, timeout=PATIENCE)

    def watched(*arguments):
        decoding.append(None)
        pair.wait()  # two do fit at once
        time.sleep(0.02)  # room for a third to barge in
        peaks.append(len(decoding))
        decoding.pop()
        return read_image(*arguments)

    monkeypatch.setattr("offramp.format.metadata.read_image", watched)
    model = offramp.load(model_folder, device="cpu", threads=4)
    with batching.Batcher(model, 25_000, lambda size: None) as batcher:
        answers = [batcher.submit(png(np.zeros((100, 100), np.uint8))) for _ in range(6)]
    assert [answer.exception(0) for answer in answers] == [None] * 6  # closing drained them
    assert max(peaks) == 2


def test_forms_that_other_clients_send(client, triton_client, model, files):
    expected = [model.predict(files[0]).label]
    wrapped = request([1], "BYTES", [base64.encodebytes(files[0]).decode()], parameters=None)
    wrapped = wrapped.replace('"data"', '"parameters": null, "data"')
    zero = {"Inference-Header-Content-Length": "0"}
    for headers in ({}, zero):
        assert client.send(INFER, wrapped, headers)[1]["outputs"][0]["data"] == expected
    status, raw = client.send(INFER, files[0], zero)
    assert status == 200 and expected[0].encode() in raw

    config = triton_client.get_model_config("tiny")
    assert (
        config["platform"] == triton_client.get_model_metadata("tiny")["platform"] == "onnx_onnxv1"
    )
    assert config["input"] == [{"name": "image", "data_type": "TYPE_STRING", "dims": [-1]}]


def test_a_long_array_is_read_across_its_pieces(client, model):
    pixels = np.random.default_rng(0).integers(0, 256, (1, 200, 200, 3), np.uint8)
    outputs = client.send(INFER, request(pixels.shape, data=pixels.tolist()))[1]["outputs"]
    assert outputs[1]["data"] == pytest.approx([model.predict(pixels[0]).probability], abs=1e-5)


def test_400_megapixels_get_413(client):
    small = png(np.zeros((1, 1), np.uint8))
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + small[24:29]
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    assert client.send("/predict", huge)[0] == 413
    assert (
        client.send(INFER, request([2], "BYTES", [base64.b64encode(huge).decode()] * 2))[0] == 413
    )


@pytest.mark.parametrize("answered", [None, "/v2", "/predict"])
@pytest.mark.parametrize("sent", [b"", b"POST /predict HTTP/1.1\r\nHo"])
def test_an_idle_connection_is_dropped(serve, model, files, answered, sent):
    with serve(model, silence_seconds=0.3).connect() as connection:
        connection.connect()
        if answered:
            body = files[0] if answered == "/predict" else None
            connection.request("POST" if body else "GET", answered, body)
            with connection.getresponse() as response:
                assert response.status == 200 and response.read()
        with suppress(ConnectionError):
            connection.sock.sendall(sent)
            assert connection.sock.recv(1) == b""  # or it times out, if the server never hangs up


@pytest.mark.parametrize(
    "opening",
    [
        b"GET /v2 HTTP/1.1\r\nX: ",
        b"POST /predict HTTP/1.1\r\nHost: tiny\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: ",
    ],
    ids=["before the body", "after the body"],
)
def test_endless_headers_are_cut_off(client, opening):
    with (
        socket.create_connection(("127.0.0.1", client.port), 5) as flood,
        pytest.raises(ConnectionError),
    ):
        flood.sendall(opening + b"x" * 2**25)


def test_stalled_uploads_give_way(serve, model, files):
    client, body = serve(model, body_bytes=2**17, silence_seconds=PATIENCE), bytes(2**17 - 1)
    with ExitStack() as stack:
        stalled = [stack.enter_context(client.connect()) for _ in range(8)]
        for connection in stalled:
            connection.request("POST", "/predict", body, {"Content-Length": 2**17})
        time.sleep(0.3)
        assert client.send("/predict", files[0]) == answer_of(model, files[0])
        assert client.metric("offramp_requests_total", status="408") == 1


def test_an_audit_of_the_traffic_shows_in_the_metrics(serve, model, files):
    client = serve(model, audited=1)
    assert client.metric("offramp_audit_images") == 0
    for count, dimming, alarm in ((60, 1, 0), (120, 5, 1)):
        for file in files[::2]:
            client.send("/predict", png(read_image(file, None) // dimming))
        wait_until(lambda n=count: client.metric("offramp_audit_images") == n)
        assert client.metric("offramp_audit_alarm") == alarm
    assert client.metric("offramp_audit_shift", measure="brightness") > 0.4
