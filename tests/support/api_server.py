"""A mock of Kubernetes's API server, for a real kubectl. It prints each deletion as a line of JSON.

Usage: api_server.py PORT PODS [FORBIDDEN...], where each FORBIDDEN is `list`, or a pod that may not be deleted.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT, COUNT, *FORBIDDEN = sys.argv[1:]
ALL_PODS = "/api/v1/namespaces/default/pods"


def pod(name):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default", "uid": name},
        "spec": {"containers": [{"name": "job"}], "terminationGracePeriodSeconds": 600},
        "status": {"phase": "Pending"},
    }


PODS = {f"{ALL_PODS}/trainer-{number}": pod(f"trainer-{number}") for number in range(int(COUNT))}
RESOURCE = {"name": "pods", "singularName": "pod", "namespaced": True, "kind": "Pod", "verbs": ["get", "list"]}
OBJECTS = PODS | {
    "/api": {"kind": "APIVersions", "versions": ["v1"]},
    "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": []},
    "/api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": [RESOURCE]},
    ALL_PODS: {"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": list(PODS.values())},
}


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, found):
        body = json.dumps(found).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def refuse(self, status, reason):
        self.answer(
            status, {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": status, "reason": reason}
        )

    def do_GET(self):
        path = self.path.partition("?")[0]
        if path == ALL_PODS and "list" in FORBIDDEN:
            self.refuse(403, "Forbidden")
        elif path in OBJECTS:
            self.answer(200, OBJECTS[path])
        else:
            self.refuse(404, "NotFound")

    def do_DELETE(self):
        options = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name = self.path.partition("?")[0].rpartition("/")[2]
        if name in FORBIDDEN:
            self.refuse(403, "Forbidden")
            return
        sys.stdout.write(json.dumps({"name": name, "options": options}) + "\n")
        sys.stdout.flush()
        self.do_GET()

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("127.0.0.1", int(PORT)), Handler)
open("listening", "w").close()
server.serve_forever()
