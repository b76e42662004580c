"""Builds and parses the XML of Blob Storage and Cloud Storage."""

from collections.abc import Iterable
from xml.etree import ElementTree

from aiohttp import web


class StorageError(Exception):
    """Ends a request with an HTTP status and the service's error code."""

    def __init__(self, status: int, code: str) -> None:
        super().__init__(code)
        self.status = status
        self.code = code


def element(tag: str, children: Iterable[ElementTree.Element] = (), /, **texts: object) -> ElementTree.Element:
    parent = ElementTree.Element(tag)
    for name, text in texts.items():
        ElementTree.SubElement(parent, name).text = str(text)
    parent.extend(children)
    return parent


def xml_response(root: ElementTree.Element, status: int = 200) -> web.Response:
    body = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return web.Response(body=body, status=status, content_type="application/xml")


async def xml_body(request: web.Request) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(await request.read())
    except ElementTree.ParseError:
        raise StorageError(400, "MalformedXML") from None
