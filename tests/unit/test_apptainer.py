import gzip
import hashlib
import io
import json
import tarfile

from dlc_matrix.runtimes.apptainer.layout import write_layout


def test_a_saved_image_becomes_a_layout_with_the_same_layers(tmp_path):
    packed = gzip.compress(b"pulled")
    image = {"Config": "config.json", "Layers": ["a/layer.tar", "blobs/sha256/b", "c/layer.tar"]}
    files = {"a/layer.tar": b"built", "blobs/sha256/b": packed, "config.json": b"{}"}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        link = tarfile.TarInfo("c/layer.tar")
        link.type, link.linkname = tarfile.SYMTYPE, "../a/layer.tar"
        tar.addfile(link)
        for name, content in {**files, "manifest.json": json.dumps([image]).encode()}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    write_layout([archive.getvalue()], tmp_path)

    def read(descriptor):
        content = (tmp_path / "blobs" / descriptor["digest"].replace(":", "/")).read_bytes()
        assert (descriptor["digest"][7:], descriptor["size"]) == (hashlib.sha256(content).hexdigest(), len(content))
        return content

    manifest = json.loads(read(*json.loads((tmp_path / "index.json").read_text())["manifests"]))
    assert read(manifest["config"]) == b"{}"
    layers = [(layer["mediaType"].rpartition(".")[2], read(layer)) for layer in manifest["layers"]]
    assert layers == [("tar", b"built"), ("tar+gzip", packed), ("tar", b"built")]
