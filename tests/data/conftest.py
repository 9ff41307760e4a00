import io
import json
import sys
import zipfile
from xml.sax.saxutils import escape, quoteattr

import pytest
from PIL import Image


@pytest.fixture
def png():
    def encode(colour="red"):
        buffer = io.BytesIO()
        Image.new("RGB", (4, 4), colour).save(buffer, "PNG")
        return buffer.getvalue()

    return encode


@pytest.fixture
def put_images(tmp_path, png):
    def put(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(png())

    return put


@pytest.fixture
def write(tmp_path, put_images):
    """Write text, bytes or a JSON value beside the images a.png and b.png."""
    put_images("a.png", "b.png")

    def write(name, content):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def workbook_bytes(sheets, merged=()):
    """Make an xlsx from rows by sheet name. A cell is text, a boolean, or a number with its format."""
    space = "http://schemas.openxmlformats.org"
    main, links = f'xmlns="{space}/spreadsheetml/2006/main"', f"{space}/officeDocument/2006/relationships"
    formats = []

    def cell(place, value):
        if isinstance(value, str):
            return f'<c r="{place}" t="inlineStr"><is><t>{escape(value)}</t></is></c>' if value else ""
        if isinstance(value, bool):
            return f'<c r="{place}" t="b"><v>{value:d}</v></c>'
        formats.append(value[1])
        return f'<c r="{place}" s="{len(formats)}"><v>{value[0]}</v></c>'

    def relationships(targets):
        items = (
            f'<Relationship Id="r{i}" Type="{links}/{kind}" Target="{to}"/>' for i, (kind, to) in enumerate(targets)
        )
        return f'<Relationships xmlns="{space}/package/2006/relationships">{"".join(items)}</Relationships>'

    parts = {}
    for number, rows in enumerate(sheets.values()):
        body = "".join(
            f'<row r="{r}">{"".join(cell(f"{chr(65 + c)}{r}", value) for c, value in enumerate(row))}</row>'
            for r, row in enumerate(rows, 1)
        )
        merges = "".join(f'<mergeCells><mergeCell ref="{span}"/></mergeCells>' for span in merged)
        parts[f"xl/worksheets/{number}.xml"] = f"<worksheet {main}><sheetData>{body}</sheetData>{merges}</worksheet>"
    parts["xl/_rels/workbook.xml.rels"] = relationships([("worksheet", name[3:]) for name in parts])
    parts["_rels/.rels"] = relationships([("officeDocument", "xl/workbook.xml")])
    names = "".join(f'<sheet name="{name}" sheetId="{i + 1}" r:id="r{i}"/>' for i, name in enumerate(sheets))
    parts["xl/workbook.xml"] = f'<workbook {main} xmlns:r="{links}"><sheets>{names}</sheets></workbook>'
    codes = "".join(f'<numFmt numFmtId="{164 + i}" formatCode={quoteattr(code)}/>' for i, code in enumerate(formats))
    styles = "".join(f'<xf numFmtId="{number}"/>' for number in (0, *range(164, 164 + len(formats))))
    parts["xl/styles.xml"] = f"<styleSheet {main}><numFmts>{codes}</numFmts><cellXfs>{styles}</cellXfs></styleSheet>"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def workbook(write):
    return lambda sheets, merged=(): write("book.xlsx", workbook_bytes(sheets, merged))


@pytest.fixture(autouse=True)
def private_datasets_cache(tmp_path, monkeypatch):
    if datasets := sys.modules.get("datasets"):
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
