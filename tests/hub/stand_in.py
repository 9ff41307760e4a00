"""As much of the Hub as its client needs to push and load, on loopback."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

USER, WRITE_TOKEN, READ_TOKEN = "me", "hf_writewritewritewrite", "hf_readreadreadread"


class Refusal(Exception):
    def __init__(self, status, code=None, **body):
        self.status, self.code, self.body = status, code, body


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    def commit(self, files, ref="main"):
        sha = hashlib.sha1(repr((len(self.commits), sorted(files.items()))).encode()).hexdigest()
        self.commits[sha], self.refs[ref] = files, sha
        return sha

    def resolve(self, revision):
        if (sha := self.refs.get(revision, revision)) not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]


def card_metadata(text):
    match = re.match(r"---\n(.*?)\n---\n", text, re.DOTALL)
    return yaml.safe_load(match[1]) if match else {}


class StandIn(ThreadingHTTPServer):
    """`drop` names a step, `"put_blob"` or `"commit"`, at which the connection breaks."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.drop = {}, {}, None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, repo_id, folder=None, private=False, **texts):
        """Make a repository with a folder's files, and `README` if it is given."""
        paths = [path for path in folder.rglob("*") if path.is_file()] if folder else []
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.repos[repo_id] = repo = Repo(private)
        repo.commit({".gitattributes": b""} | files | {f"{name}.md": text.encode() for name, text in texts.items()})
        return repo


_REPO = r"(?P<repo>[^/]+/[^/]+)"
_ROUTES = [
    ("POST", r"/api/repos/create", "create"),
    ("POST", r"/api/validate-yaml", "validate"),
    ("POST", rf"/api/models/{_REPO}/preupload/(?P<revision>.+)", "preupload"),
    ("POST", rf"/api/models/{_REPO}/commit/(?P<revision>.+)", "commit"),
    ("POST", rf"/api/models/{_REPO}/branch/(?P<revision>.+)", "branch"),
    ("POST", rf"/{_REPO}\.git/info/lfs/objects/batch", "batch"),
    ("PUT", r"/blobs/(?P<oid>\w+)", "put_blob"),
    ("GET", rf"/api/models/{_REPO}/auth-check/write", "check_write_access"),
    ("GET", rf"/api/models/{_REPO}(/revision/(?P<revision>.+))?", "info"),
    ("GET", rf"/api/models/{_REPO}/tree/(?P<revision>[^/]+)(/(?P<path>.+))?", "tree"),
    ("GET", rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "download"),
]


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        url = urlsplit(self.path)
        self.query, self.extra = parse_qs(url.query), {}
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            status, content = 200, self.route(url.path)
        except ConnectionAbortedError:
            return
        except Refusal as refusal:
            status, content = refusal.status, {"error": refusal.code or "Refused"} | refusal.body
            self.extra |= {"X-Error-Code": refusal.code} if refusal.code else {}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (self.extra | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *args):
        pass

    def route(self, path):
        for method, pattern, step in _ROUTES:
            if method == self.command.replace("HEAD", "GET") and (match := re.fullmatch(pattern, path)):
                if step == self.server.drop:
                    raise ConnectionAbortedError
                if (method == "POST" or step == "check_write_access") and self.token != WRITE_TOKEN:
                    raise Refusal(403 if self.token == READ_TOKEN else 401)
                arguments = {name: unquote(value) for name, value in match.groupdict().items() if value}
                if "repo" in arguments:
                    self.repo_id = arguments["repo"]
                    repo = arguments["repo"] = self.server.repos.get(self.repo_id)
                    if repo is None or (repo.private and self.token not in (READ_TOKEN, WRITE_TOKEN)):
                        raise Refusal(401, "RepoNotFound")
                return getattr(self, step)(**arguments)
        raise Refusal(404)

    def create(self):
        request = json.loads(self.body)
        repo_id = f"{request.get('organization') or USER}/{request['name']}"
        if repo_id in self.server.repos:
            raise Refusal(409, url=f"{self.server.url}/{repo_id}")
        self.server.add(repo_id, private=bool(request.get("private") or request.get("visibility") == "private"))
        return {"url": f"{self.server.url}/{repo_id}"}

    def check_write_access(self, repo):
        return {}

    def validate(self):
        bases = card_metadata(json.loads(self.body)["content"]).get("base_model", [])
        if wrong := [base for base in bases if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", base)]:
            raise Refusal(400, errors=[{"message": f"{wrong} is not a model id"}])
        return {}

    def branch(self, repo, revision):
        if revision in repo.refs:
            raise Refusal(409)
        repo.refs[revision] = repo.refs["main"]
        return {}

    def preupload(self, repo, revision):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith(".safetensors") else "regular" for path in paths]
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)]
        }

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        return {
            "objects": [o | {"actions": {"upload": {"href": f"{self.server.url}/blobs/{o['oid']}"}}} for o in objects]
        }

    def put_blob(self, oid):
        assert hashlib.sha256(self.body).hexdigest() == oid
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, repo, revision):
        files = dict(repo.files(revision))
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        page, is_pr = f"{self.server.url}/{self.repo_id}", "create_pr" in self.query
        sha = repo.commit(files, "refs/pr/1" if is_pr else revision)
        pull_request = f"{page}/discussions/1" if is_pr else None
        return {"commitOid": sha, "commitUrl": f"{page}/commit/{sha}", "pullRequestUrl": pull_request}

    def info(self, repo, revision="main"):
        files = repo.files(revision)
        return {
            "id": self.repo_id,
            "sha": repo.resolve(revision),
            "private": repo.private,
            "siblings": [{"rfilename": name} for name in files],
            "cardData": card_metadata(files.get("README.md", b"").decode()),
        }

    def tree(self, repo, revision, path=None):
        files = {name: data for name, data in repo.files(revision).items() if not path or name.startswith(f"{path}/")}
        if not files:
            raise Refusal(404, "EntryNotFound")
        return [{"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()]

    def download(self, repo, revision, path):
        self.extra["X-Repo-Commit"] = repo.resolve(revision)
        if (content := repo.files(revision).get(path)) is None:
            raise Refusal(404, "EntryNotFound")
        self.extra["ETag"] = f'"{_oid(content)}"'
        return content


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
