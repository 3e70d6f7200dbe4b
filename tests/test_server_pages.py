"""The server and browsers: other sites' pages are kept out, and its own works offline."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fixtures import MODELS
from servers import EVERY_TASK, client_of, serving
from test_page import browser  # noqa: F401

from graphrt.serve.origins import Origins, parse_origin

pytestmark = pytest.mark.xdist_group("server")
BERT, BODY, SITE = MODELS / "bert", '{"inputs": "a"}', "https://app.example"
LOCAL, EVERYWHERE = Origins((), "127.0.0.1", loopback=True), Origins((), "0.0.0.0")
ALLOWING = Origins((SITE,), "127.0.0.1", loopback=True)


@pytest.mark.parametrize(
    ("origins", "host", "origin", "status"),
    [
        (LOCAL, "127.0.0.1:8090", None, 200),
        (LOCAL, "[::1]:8090", "http://[::1]:8090", 200),
        (LOCAL, "LOCALHOST:9000", "http://localhost:9000", 200),  # Through a tunnel.
        (LOCAL, "host.docker.internal:8090", None, 200),
        (LOCAL, "upstream", None, 200),
        (LOCAL, "127.0.0.1:8090", SITE, 403),
        (LOCAL, "127.0.0.1:8090", "null", 403),
        (LOCAL, "localhost:8090", "http://localhost:3000", 403),
        (LOCAL, "site.example:8090", None, 403),
        (LOCAL, "site.example:8090", "http://site.example:8090", 403),
        (LOCAL, "localhost.site.example", None, 403),
        (LOCAL, "127.0.0.1.site.example", None, 403),
        (LOCAL, "neighbour:8090", "http://neighbour:8090", 403),
        (EVERYWHERE, "embed.default.svc:80", None, 200),
        (EVERYWHERE, "embedder:8090", "http://embedder:8090", 200),
        (EVERYWHERE, "192.0.2.1:8090", "http://192.0.2.1:8090", 200),
        (EVERYWHERE, "192.0.2.1:8090", SITE, 403),
        (EVERYWHERE, "site.example:8090", "http://site.example:8090", 403),
        (ALLOWING, "127.0.0.1:8090", SITE, 200),
        (ALLOWING, "app.example", None, 200),  # A proxy that passes its name on.
        (ALLOWING, "127.0.0.1:8090", f"{SITE}.site.example", 403),
        (ALLOWING, "site.example", None, 403),
        (Origins(("*",), "127.0.0.1", loopback=True), "site.example", "null", 200),
    ],
)
def test_who_may_use_a_server_with_no_key(origins, host, origin, status):
    headers = {"host": host, "content-type": "text/plain"} | ({"origin": origin} if origin else {})
    with client_of(BERT, origins=origins) as client:
        replies = (
            client.post("/embed", content=BODY, headers=headers),
            client.get("/info", headers=headers),
        )
    for reply in replies:
        assert (reply.status_code, "--cors-allow-origin" in reply.text) == (status, status == 403)


def test_a_preflight_needs_no_key_and_a_page_can_read_a_refusal():
    asking = {"access-control-request-method": "POST"}
    asking["access-control-request-headers"] = "authorization,x-stainless-os"
    origins = Origins((parse_origin("HTTPS://App.example:443/"),), "127.0.0.1", loopback=True)
    with client_of(BERT, key="k", origins=origins) as client:
        allowed = client.options("/embed", headers=asking | {"origin": SITE})
        refused = client.post("/embed", content=BODY, headers={"origin": SITE})
        other = client.options("/embed", headers=asking | {"origin": "https://site.example"})
        proxied = {"host": "site.example", "authorization": "Bearer k"}
        assert client.post("/embed", content=BODY, headers=proxied).status_code == 200
        assert client.get("/docs/swagger-ui-bundle.js").status_code == 200
    assert [
        (reply.status_code, reply.headers.get("access-control-allow-origin"))
        for reply in (allowed, refused, other)
    ] == [(200, SITE), (401, SITE), (400, None)]


@pytest.mark.slow
def test_the_example_has_the_models_own_mask():
    with client_of(MODELS.parent / "families" / "roberta.fill_mask") as client:
        body = client.get("/openapi.json").json()["paths"]["/fill-mask"]["post"]["requestBody"]
        example = body["content"]["application/json"]["example"]
        assert client.post("/fill-mask", json=example).status_code == 200


class Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.slow
def test_in_a_browser(browser):  # noqa: F811
    options = [part for model in EVERY_TASK for part in ("-m", model)] + ["--precision", "f32"]
    with site() as friend, site() as stranger:
        with serving(*options, "--cors-allow-origin", f"{SITE},{friend}") as server:
            page, strays = browser.new_page(), []
            page.set_default_timeout(120_000)
            page.on("pageerror", strays.append)
            page.route(
                lambda url: not url.startswith("http://127.0.0.1:"),
                lambda route: (strays.append(route.request.url), route.abort()),
            )
            page.goto(f"{server.url}/docs")
            page.wait_for_selector(".opblock")
            blocks = page.locator(".opblock").all()
            assert len(blocks) == len(server.call("/openapi.json")[1]["paths"])
            for block in blocks:
                block.locator(".opblock-summary-control").dispatch_event("click")
                with page.expect_response(lambda x: x.request.resource_type == "fetch") as reply:
                    block.locator("button.execute").click()
                assert reply.value.status == 200, reply.value.url
                block.locator(".opblock-summary-control").dispatch_event("click")
            assert not strays

            post = "([url, options]) => fetch(url, options).then(x => x.status)"
            sent, url = {"method": "POST", "body": BODY}, f"{server.url}/embed"
            page.goto(friend)
            typed = {"headers": {"content-type": "application/json"}}  # So it has a preflight.
            assert page.evaluate(post, [url, sent | typed]) == 200
            page.goto(stranger)
            page.evaluate(post, [url, sent | {"mode": "no-cors"}])
            assert 'te_request_failure{err="403"} 1.0' in server.call("/metrics")[1]
