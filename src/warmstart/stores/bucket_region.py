"""Asks S3 which region a bucket is in. obstore shows no header of an answer, and follows no such redirect."""

from __future__ import annotations

import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any

_WRONG_REGION = re.compile("redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint")
_PATIENCE_S = 10.0


def is_of_a_wrong_region(error: OSError) -> bool:
    return _WRONG_REGION.search(str(error)) is not None


def region_of(url: str, options: Mapping[str, Any]) -> str | None:
    """`options` are obstore's. The request is not signed, since a refusal names the region too."""
    name, client = url.partition("://")[2], options["client_options"]
    address = str(options.get("endpoint") or "https://s3.amazonaws.com").rstrip("/")
    is_in_the_host = "endpoint" in options and str(options.get("virtual_hosted_style_request")).lower() == "true"
    authority = client.get("root_certificate")
    secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cadata=authority and authority.decode()))
    proxies = dict.fromkeys(("http", "https"), client["proxy_url"]) if "proxy_url" in client else None
    opener = urllib.request.build_opener(secure, urllib.request.ProxyHandler(proxies))
    request = urllib.request.Request(address if is_in_the_host else f"{address}/{name}", method="HEAD")
    try:
        answer = opener.open(request, timeout=_PATIENCE_S)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    except OSError:
        return None
    with answer:
        region: str = answer.headers.get("x-amz-bucket-region", "")
    return region if re.fullmatch("[a-z0-9-]+", region) else None
