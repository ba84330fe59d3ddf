"""A mock of any webhook, which is reached as an HTTP proxy. It prints each post as a line of JSON.

Usage: chat_hook.py PORT [STATUS:RETRY_AFTER...], with the answers to the first posts. All others get 200.
"""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

PORT, *REFUSALS = sys.argv[1:]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        print(json.dumps({"at": time.time(), "url": self.path, "body": body}), flush=True)
        status, _, retry_after = (REFUSALS.pop(0) if REFUSALS else "200").partition(":")
        self.send_response(int(status))
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass


server = HTTPServer(("127.0.0.1", int(PORT)), Handler)
open("listening", "w").close()
server.serve_forever()
