//! Plain JSON calls to the API server.

use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Client,
    api::{GetParams, Patch, PatchParams, PostParams},
    core::Request,
};
use serde_json::{Value, json};

const AT_ONCE: usize = 16;

pub(crate) struct Api(pub(crate) Client);

impl Api {
    pub(crate) async fn get(&self, collection: &str, name: &str) -> anyhow::Result<Value> {
        Ok(self.0.request(Request::new(collection).get(name, &GetParams::default())?).await?)
    }

    /// One of the API server's counters, summed over the series for which `counts` is true.
    pub(crate) async fn counter(&self, name: &str, counts: impl Fn(&str) -> bool) -> anyhow::Result<f64> {
        let page = self.0.request_text(Request::new("").get("metrics", &GetParams::default())?).await?;
        let series = page.lines().filter(|line| line.starts_with(name) && counts(line));
        Ok(series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
    }

    pub(crate) async fn post(&self, collection: &str, object: &Value) -> anyhow::Result<Value> {
        let mut request =
            Request::new(collection).create(&PostParams::default(), object.to_string().into())?;
        // kube ends the URI with an empty query, which a call to a webhook does not have.
        *request.uri_mut() = collection.parse()?;
        Ok(self.0.request(request).await?)
    }

    pub(crate) async fn set_status(
        &self,
        collection: &str,
        name: &str,
        status: &Value,
    ) -> anyhow::Result<()> {
        let patch = Patch::Merge(json!({ "status": status }));
        self.0
            .request_text(Request::new(collection).patch_subresource(
                "status",
                name,
                &PatchParams::default(),
                &patch,
            )?)
            .await?;
        Ok(())
    }

    /// Creates the objects, each with its status, and returns their UIDs in order. A `*` in the collection
    /// stands for each object's namespace.
    pub(crate) async fn create_all(
        &self,
        collection: &str,
        objects: impl Iterator<Item = Value>,
    ) -> anyhow::Result<Vec<Value>> {
        let create = async |object: Value| {
            let collection =
                &collection.replace('*', object["metadata"]["namespace"].as_str().unwrap_or_default());
            let mut created = self.post(collection, &object).await?;
            if !object["status"].is_null() {
                self.set_status(
                    collection,
                    object["metadata"]["name"].as_str().unwrap_or_default(),
                    &object["status"],
                )
                .await?;
            }
            anyhow::Ok(created["metadata"]["uid"].take())
        };
        stream::iter(objects).map(create).buffered(AT_ONCE).try_collect().await
    }
}
