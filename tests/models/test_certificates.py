"""The advice for a network with its own certificates works with the installed hub client."""

import os
import re
import subprocess
import sys
import threading

import pytest
from werkzeug.exceptions import NotFound
from werkzeug.serving import make_server, make_ssl_devcert

ASK = "from composer_ext.models import hub; hub.config_file('owner/model')"


@pytest.mark.slow
@pytest.mark.each_stack
def test_the_variable_that_the_error_names_cures_it(tmp_path):
    certificate, key = make_ssl_devcert(str(tmp_path / "hub"), host="localhost")
    server = make_server("localhost", 0, NotFound(), ssl_context=(certificate, key))
    threading.Thread(target=server.serve_forever).start()
    environment = {name: value for name, value in os.environ.items() if not re.search("(?i)proxy|^HF_|CERT|_CA_", name)}
    environment.update(HF_ENDPOINT=f"https://localhost:{server.port}", HF_HOME=str(tmp_path))

    def error(**variables):
        command = [sys.executable, "-c", ASK]
        return subprocess.run(
            command, env={**environment, **variables}, capture_output=True, text=True, check=False
        ).stderr

    try:
        *_, variable = re.findall(r"certificates in (\w+)\.", error())
        assert "does not serve it (HTTP 404)" in error(**{variable: certificate})
    finally:
        server.shutdown()
