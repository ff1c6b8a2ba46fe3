//! Relace's and Morph's wire formats.

use std::collections::HashMap;
use std::time::Duration;

use reqwest::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::{Error, Result};
use crate::files::SourceFile;
use crate::outbound;

const LARGEST_ANSWER: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Vendor {
    Relace,
    Morph,
}

pub struct Provider {
    vendor: Vendor,
    key: String,
    base_url: String,
    timeout: Duration,
}

impl Provider {
    pub fn configured(
        timeout: Duration,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Option<Self> {
        let setting = |name: String| {
            variable(&name)
                .map(|value| value.trim().to_owned())
                .filter(|value| !value.is_empty())
        };
        let vendors = [
            (Vendor::Relace, "RELACE", "https://models.relace.ai"),
            (Vendor::Morph, "MORPH", "https://api.morphllm.com/v1"),
        ];
        vendors.into_iter().find_map(|(vendor, prefix, base_url)| {
            let key = setting(format!("{prefix}_API_KEY"))?;
            Some(Self {
                vendor,
                key,
                base_url: setting(format!("{prefix}_BASE_URL")).unwrap_or_else(|| base_url.into()),
                timeout,
            })
        })
    }

    pub fn name(&self) -> &'static str {
        match self.vendor {
            Vendor::Relace => "relace",
            Vendor::Morph => "morphllm",
        }
    }

    pub fn limits_tokens(&self) -> bool {
        self.vendor == Vendor::Relace
    }

    pub fn failure(&self, reason: impl Into<String>) -> Error {
        Error::Provider {
            provider: self.name(),
            reason: reason.into(),
        }
    }

    pub async fn apply(&self, code: &str, edit: &str, model: &str) -> Result<String> {
        let model = |default| {
            if matches!(model, "" | "auto") {
                default
            } else {
                model
            }
        };
        let mut answer = match self.vendor {
            Vendor::Relace => {
                let request = json!({"initial_code": code, "edit_snippet": edit, "model": model("relace-apply-3"), "stream": false});
                self.call("/v1/code/apply", request).await?
            }
            Vendor::Morph => {
                let message = json!({"role": "user", "content": format!("<code>{code}</code>\n<update>{edit}</update>")});
                let answer = self
                    .call(
                        "/chat/completions",
                        json!({"model": model("auto"), "messages": [message], "stream": false}),
                    )
                    .await?;
                answer["choices"][0].clone()
            }
        };
        if answer["finish_reason"]
            .as_str()
            .is_some_and(|reason| reason != "stop")
        {
            return Err(self.failure("its answer was cut off"));
        }
        match answer
            .pointer_mut(if self.vendor == Vendor::Relace {
                "/mergedCode"
            } else {
                "/message/content"
            })
            .map(Value::take)
        {
            Some(Value::String(code)) => Ok(code),
            _ => Err(self.failure("its answer holds no code")),
        }
    }

    /// Scores, each with the position of its file in `sources`.
    pub async fn rank(
        &self,
        query: &str,
        sources: &[SourceFile],
        token_limit: u32,
    ) -> Result<Vec<(usize, f64)>> {
        let answer = match self.vendor {
            Vendor::Relace => {
                let codebase: Vec<_> = sources
                    .iter()
                    .map(|it| json!({"filename": it.path, "content": it.content}))
                    .collect();
                self.call(
                    "/v2/code/rank",
                    json!({"query": query, "codebase": codebase, "token_limit": token_limit}),
                )
                .await?
            }
            Vendor::Morph => {
                let documents: Vec<_> = sources.iter().map(|it| &it.content).collect();
                self.call(
                    "/rerank",
                    json!({"model": "morph-rerank-v3", "query": query, "documents": documents}),
                )
                .await?
            }
        };
        let positions: HashMap<&str, usize> = sources
            .iter()
            .enumerate()
            .map(|(at, it)| (&*it.path, at))
            .collect();
        let score = |result: &Value| match self.vendor {
            Vendor::Relace => Some((
                *positions.get(result["filename"].as_str()?)?,
                result["score"].as_f64()?,
            )),
            Vendor::Morph => Some((
                result["index"].as_u64()? as usize,
                result["relevance_score"].as_f64()?,
            )),
        };
        let scores = answer["results"]
            .as_array()
            .and_then(|results| results.iter().map(score).collect());
        scores.ok_or_else(|| self.failure("its answer is no ranking of these files"))
    }

    async fn call(&self, route: &str, request: Value) -> Result<Value> {
        let url = format!("{}{route}", self.base_url.trim_end_matches('/')).parse();
        let url = url.map_err(|error| self.failure(format!("its address is no URL: {error}")))?;
        let exchange = async {
            let request = outbound::CLIENT
                .request(reqwest::Method::POST, url)
                .bearer_auth(&self.key)
                .header(CONTENT_TYPE, "application/json")
                .body(request.to_string());
            let (mut reply, mut body) = (request.send().await?, Vec::new());
            while let Some(chunk) = reply
                .chunk()
                .await?
                .filter(|_| body.len() <= LARGEST_ANSWER)
            {
                body.extend_from_slice(&chunk);
            }
            Ok((reply.status(), body))
        };
        let outcome = tokio::time::timeout(self.timeout, exchange).await;
        let outcome =
            outcome.map_err(|_| self.failure(format!("it timed out after {:?}", self.timeout)))?;
        let (status, body) = outcome.map_err(|error| self.failure(outbound::cause(error)))?;
        if !status.is_success() {
            // A refusal may quote the key.
            let said: String = String::from_utf8_lossy(&body)
                .replace(&self.key, "[key]")
                .chars()
                .take(300)
                .collect();
            return Err(self.failure(format!("HTTP {}: {said}", status.as_u16())));
        }
        serde_json::from_slice(&body).map_err(|_| self.failure("its answer is cut off, or no JSON"))
    }
}
