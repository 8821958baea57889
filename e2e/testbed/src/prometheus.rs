//! A real Prometheus beside the control plane, and history to fill it with.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::PathBuf,
};

use anyhow::Context;

use crate::{Cluster, Packages, Run, Source, until};

/// Stopped, and emptied, when dropped.
pub struct Prometheus<'a>(pub &'a Cluster);

/// With this flag, promtool writes a few large blocks, which is much faster than many small ones.
const LARGE_BLOCKS: &str = "--max-block-duration=2000h";
const DATA: &str = "prometheus-data";

impl Prometheus<'_> {
    /// The control plane's address on the cluster's own network.
    pub const ADDRESS: &'static str = "10.200.0.1:9090";

    /// `prometheus` or `promtool`.
    pub fn program(name: &str) -> anyhow::Result<PathBuf> {
        let unpacked =
            Packages::in_workspace().unpacked(Source::Debian("trixie", &["prometheus", "promtool"]))?;
        Ok(unpacked.join("usr/bin").join(name))
    }

    /// Starts it, or starts it again so that it reads new history.
    pub fn start(&self, config: &serde_json::Value) -> anyhow::Result<()> {
        self.stop()?;
        fs::write(self.0.folder().join("prometheus.json"), config.to_string())?;
        let (program, listen) =
            (Self::program("prometheus")?, format!("--web.listen-address={}", Self::ADDRESS));
        let storage = format!("--storage.tsdb.path={DATA}");
        let flags = ["--config.file=prometheus.json", "--storage.tsdb.retention.time=60d", &storage, &listen];
        self.0.daemon(
            "prometheus",
            None,
            &[&[program.to_str().context("the path is not text")?][..], &flags].concat(),
        )?;
        until("Prometheus answers", || self.query("1")).map(drop)
    }

    pub fn query(&self, expression: &str) -> anyhow::Result<String> {
        let url = format!("http://{}", Self::ADDRESS);
        self.0.command(Self::program("promtool")?).args(["query", "instant", &url, expression]).read()
    }

    /// Stores the samples that `write` prints. Each line has a series, a value and a time in seconds.
    pub fn import(&self, write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> anyhow::Result<()> {
        let path = self.0.folder().join("history.txt");
        let mut file = BufWriter::new(File::create(&path)?);
        write(&mut file).and_then(|()| writeln!(file, "# EOF")).and_then(|()| file.flush())?;
        self.create_blocks(&["openmetrics", "history.txt", DATA])?;
        Ok(fs::remove_file(path)?)
    }

    /// Evaluates recording rules over the past, as if they had been loaded all along.
    pub fn record(&self, rules: &str, from: u64, to: u64) -> anyhow::Result<()> {
        self.start(&serde_json::json!({}))?;
        fs::write(self.0.folder().join("rules.yaml"), rules)?;
        let flags =
            [format!("--start={from}"), format!("--end={to}"), format!("--url=http://{}", Self::ADDRESS)];
        let [start, end, url] = flags.each_ref().map(String::as_str);
        self.create_blocks(&["rules", start, end, url, &format!("--output-dir={DATA}"), "rules.yaml"])
    }

    fn create_blocks(&self, arguments: &[&str]) -> anyhow::Result<()> {
        let mut promtool = self.0.command(Self::program("promtool")?);
        promtool.args(["tsdb", "create-blocks-from", LARGE_BLOCKS]).args(arguments).read().map(drop)
    }

    fn stop(&self) -> anyhow::Result<()> {
        if self.0.is_running("prometheus") { self.0.stop_daemon("prometheus", "TERM") } else { Ok(()) }
    }
}

impl Drop for Prometheus<'_> {
    fn drop(&mut self) {
        _ = self.stop();
        _ = fs::remove_dir_all(self.0.folder().join(DATA));
    }
}
