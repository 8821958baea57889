//! Builds the JSON Patch and the warnings with which a webhook answers.

use serde::Serialize;
use serde_json::{Value, json};

use crate::pod::{Container, PodOutline};

#[derive(Default)]
pub(super) struct Mutation {
    /// JSON Patch operations.
    pub(super) operations: Vec<Value>,
    pub(super) warnings: Vec<String>,
}

impl Mutation {
    pub(super) fn of_warnings(warnings: Vec<String>) -> Self {
        Self { operations: vec![], warnings }
    }

    pub(super) fn remove_where<T>(&mut self, list: &str, items: &[T], is_unwanted: impl Fn(&T) -> bool) {
        for (index, _) in items.iter().enumerate().rev().filter(|(_, item)| is_unwanted(item)) {
            self.remove(&format!("{list}/{index}"));
        }
    }

    pub(super) fn append(&mut self, list: &str, length: usize, items: impl Iterator<Item = Value>) {
        self.insert(list, length, items.map(|item| (usize::MAX, item)));
    }

    /// Inserts each item at its index, or at the end if the list is too short. The list has `length` items. An empty
    /// list may be absent from the object, so its first item creates it.
    pub(super) fn insert(&mut self, list: &str, length: usize, items: impl Iterator<Item = (usize, Value)>) {
        for (length, (index, item)) in (length..).zip(items) {
            match length {
                0 => self.add(list, &json!([item])),
                _ if index < length => self.add(&format!("{list}/{index}"), &item),
                _ => self.add(&format!("{list}/-"), &item),
            }
        }
    }

    pub(super) fn set_list<T: PartialEq + Serialize>(&mut self, path: &str, present: &[T], wanted: &[T]) {
        if present != wanted {
            self.add(path, &json!(wanted));
        }
    }

    /// Puts back, in their old places, our items that the list has lost.
    pub(super) fn restore_list<T: PartialEq + Serialize>(
        &mut self,
        path: &str,
        present: &[T],
        old: &[T],
        is_ours: impl Fn(&T) -> bool,
    ) {
        let lost = old.iter().enumerate().filter(|(_, item)| is_ours(item) && !present.contains(item));
        self.insert(path, present.len(), lost.map(|(index, item)| (index, json!(item))));
    }

    pub(super) fn add(&mut self, path: &str, value: &Value) {
        self.operations.push(json!({ "op": "add", "path": path, "value": value }));
    }

    pub(super) fn remove(&mut self, path: &str) {
        self.operations.push(json!({ "op": "remove", "path": path }));
    }
}

pub(super) fn with_paths(pod: &PodOutline) -> impl Iterator<Item = (String, &Container)> {
    let lists = [("initContainers", &pod.spec.init_containers), ("containers", &pod.spec.containers)];
    lists.into_iter().flat_map(|(list, containers)| {
        containers
            .iter()
            .enumerate()
            .map(move |(index, container)| (format!("/spec/{list}/{index}"), container))
    })
}

pub(super) fn metadata_path(map: &str, key: &str) -> String {
    format!("/metadata/{map}/{}", key.replace('~', "~0").replace('/', "~1"))
}
