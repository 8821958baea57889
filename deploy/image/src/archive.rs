//! A one-layer image, written as an archive that is both an OCI layout and what `docker load` reads.
//! The same files always give the same bytes.

use std::{
    collections::BTreeMap,
    env::consts::ARCH,
    fs, io,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

/// NVML and the MPS programs link against these, which newer programs no longer do.
const DRIVER_NEEDS: [&str; 4] = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"];
const NOTICES: [&str; 2] = ["/usr/share/doc/libc6/copyright", "/usr/share/doc/libgcc-s1/copyright"];

/// Where the loader and NVIDIA's toolkit look for libraries in a Debian-like image.
pub fn library_folder() -> String {
    format!("usr/lib/{ARCH}-linux-gnu")
}

enum Entry {
    Folder(u32),
    File(Vec<u8>, u32),
    Link(String),
}

pub struct Image {
    name: String,
    entries: BTreeMap<PathBuf, Entry>,
    env: Vec<String>,
    command: Vec<String>,
}

impl Image {
    /// An image with the usual top-level folders and links. Paths in it are written without the leading slash.
    pub fn new(name: &str) -> Self {
        let mut image = Self { name: name.into(), entries: BTreeMap::new(), env: vec![], command: vec![] };
        image.add("etc", Entry::Folder(0o755));
        image.add("tmp", Entry::Folder(0o1777));
        for folder in ["bin", "lib", "lib64"] {
            image.add(&format!("usr/{folder}"), Entry::Folder(0o755));
            image.link(folder, &format!("usr/{folder}"));
        }
        image
    }

    pub fn copy(&mut self, source: &Path, path: &str) -> anyhow::Result<()> {
        let bytes = fs::read(source).with_context(|| format!("cannot read {}", source.display()))?;
        self.add(path, Entry::File(bytes, 0o755));
        Ok(())
    }

    pub fn text(&mut self, path: &str, text: &str) {
        self.add(path, Entry::File(text.into(), 0o644));
    }

    pub fn link(&mut self, path: &str, target: &str) {
        self.add(path, Entry::Link(target.into()));
    }

    pub fn env(&mut self, entry: &str) {
        self.env.push(entry.into());
    }

    pub fn command(&mut self, words: &[&str]) {
        self.command = words.iter().map(|&word| word.into()).collect();
    }

    /// Adds the libraries that `program` loads on this machine, and the rest of glibc that the driver needs.
    pub fn add_glibc(&mut self, program: &Path) -> anyhow::Result<()> {
        let listing = Command::new("ldd").arg(program).output().context("cannot run ldd")?;
        ensure!(listing.status.success(), "ldd cannot read {}", program.display());
        let listing = String::from_utf8(listing.stdout)?;
        let mut libraries: Vec<_> =
            listing.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect();
        let libc = libraries
            .iter()
            .find(|path| path.ends_with("libc.so.6"))
            .context("the image must be built on a glibc system")?
            .clone();
        libraries.extend(DRIVER_NEEDS.map(|name| libc.with_file_name(name)));
        for library in libraries {
            // The loader searches where this machine keeps them, which is beneath /usr in the image.
            let path = library.to_string_lossy();
            self.copy(&library, &format!("usr{}", path.trim_start_matches("/usr")))?;
        }
        for (path, notice) in NOTICES.iter().filter_map(|path| Some((path, fs::read_to_string(path).ok()?))) {
            self.text(&path[1..], &notice);
        }
        Ok(())
    }

    pub fn write(&self, path: &Path) -> anyhow::Result<()> {
        let mut files = BTreeMap::new();
        let mut blob = |kind: &str, bytes: Vec<u8>| {
            let (digest, size) = (hex::encode(Sha256::digest(&bytes)), bytes.len());
            files.insert(format!("blobs/sha256/{digest}").into(), Entry::File(bytes, 0o644));
            json!({
                "mediaType": format!("application/vnd.oci.image.{kind}"),
                "digest": format!("sha256:{digest}"),
                "size": size,
            })
        };
        let layer = blob("layer.v1.tar", pack(&self.entries)?);
        let config = json!({
            "architecture": if ARCH == "x86_64" { "amd64" } else { "arm64" },
            "os": "linux",
            "config": { "Env": self.env, "Cmd": self.command },
            "rootfs": { "type": "layers", "diff_ids": [layer["digest"]] },
        });
        let config = blob("config.v1+json", config.to_string().into());
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config,
            "layers": [layer],
        });
        let mut manifest = blob("manifest.v1+json", manifest.to_string().into());
        manifest["annotations"] = json!({
            "io.containerd.image.name": self.name,
            "org.opencontainers.image.ref.name": self.name.rsplit(':').next(),
        });

        let location =
            |blob: &Value| format!("blobs/{}", blob["digest"].as_str().unwrap_or_default().replace(':', "/"));
        for (name, content) in [
            ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
            ("index.json", json!({ "schemaVersion": 2, "manifests": [manifest] })),
            (
                "manifest.json",
                json!([{ "Config": location(&config), "RepoTags": [self.name], "Layers": [location(&layer)] }]),
            ),
        ] {
            files.insert(name.into(), Entry::File(content.to_string().into(), 0o644));
        }
        // A cluster that is starting may be reading the archive that this replaces.
        let draft = path.with_extension(std::process::id().to_string());
        fs::write(&draft, pack(&files)?)
            .and_then(|()| fs::rename(&draft, path))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn add(&mut self, path: &str, entry: Entry) {
        for parent in Path::new(path).ancestors().skip(1).filter(|parent| *parent != Path::new("")) {
            self.entries.entry(parent.into()).or_insert(Entry::Folder(0o755));
        }
        self.entries.insert(path.into(), entry);
    }
}

fn pack(entries: &BTreeMap<PathBuf, Entry>) -> io::Result<Vec<u8>> {
    let mut archive = Builder::new(vec![]);
    for (path, entry) in entries {
        let (kind, mode, bytes) = match entry {
            Entry::Folder(mode) => (EntryType::Directory, *mode, &[][..]),
            Entry::File(bytes, mode) => (EntryType::Regular, *mode, &bytes[..]),
            Entry::Link(_) => (EntryType::Symlink, 0o777, &[][..]),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(bytes.len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        match entry {
            Entry::Link(target) => archive.append_link(&mut header, path, target)?,
            _ => archive.append_data(&mut header, path, bytes)?,
        }
    }
    archive.into_inner()
}
