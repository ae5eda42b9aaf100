"""An S3 server on loopback that can be made to fail."""

from urllib.parse import parse_qsl, urlencode

from moto.server import DomainDispatcherApplication, create_backend_app

_EMPTY_PAGE = (
    b"<ListBucketResult><IsTruncated>true</IsTruncated><KeyCount>0</KeyCount>"
    b"<NextContinuationToken>start</NextContinuationToken></ListBucketResult>"
)


class FaultyS3:
    """It is down while the file `down` exists, so that a rank can switch it."""

    def __init__(self, down):
        self.down, self.starts_with_empty_page = down, False
        self.app = DomainDispatcherApplication(create_backend_app)

    def __call__(self, request, start_response):
        if self.down.exists():
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            start_response("500 Internal Server Error", [("Content-Length", "0")])
            return [b""]
        query = dict(parse_qsl(request.get("QUERY_STRING", ""), keep_blank_values=True))
        if self.starts_with_empty_page and "list-type" in query:
            if "continuation-token" not in query:
                start_response("200 OK", [("Content-Length", str(len(_EMPTY_PAGE)))])
                return [_EMPTY_PAGE]
            del query["continuation-token"]
            request["QUERY_STRING"] = urlencode(query)
        return self.app(request, start_response)
