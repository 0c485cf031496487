//! A transcription, as the chat that llama-server makes of it.

use bytes::Bytes;
use sublet_domain::{Chat, Error, Input, Message, Options, Part, Request, Role};

use super::{Backend, Replies};
use crate::pictures::{Kind, Picture, Source};

/// A sound to write down.
pub struct Transcription {
    pub file: Bytes,
    /// Unless it is empty, it replaces the usual instruction.
    pub prompt: String,
    pub language: String,
    pub options: Options,
}

impl Backend {
    pub async fn transcribe(
        &self,
        Transcription { file, prompt, language, options }: Transcription,
    ) -> Result<Replies, Error> {
        let model = self.model().await?;
        if !model.audio {
            return Err(Error::Unsupported("transcribing needs an --mmproj that has an audio encoder".into()));
        }
        // LFM2-Audio is told its job by the system prompt.
        let is_lfm2 = ["<|tool_list_start|>", "<|tool_list_end|>"].iter().all(|tag| model.chat_template.contains(tag));
        let mut text = if prompt.is_empty() && !is_lfm2 { "Transcribe audio to text".into() } else { prompt };
        if !language.is_empty() {
            text += &format!(" (language: {language})");
        }
        let message = |role, content| Message { role, content, ..Message::default() };
        let system = is_lfm2.then(|| message(Role::System, vec![Part::Text("Perform ASR.".into())]));
        let messages =
            system.into_iter().chain([message(Role::User, vec![Part::Text(text), Part::Media(0)])]).collect();
        let sound = Picture { source: Source::Inline(file), origin: "file".into(), kind: Kind::Sound };
        self.reply(Request { input: Input::Chat(Chat { messages, ..Chat::default() }), media: vec![sound], options })
            .await
    }
}
