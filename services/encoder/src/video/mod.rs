//! Videos: laid out from their containers alone, and decoded while their first clips are already encoded and read.

mod frames;
mod plan;
mod sampling;
mod track;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use sublet_domain::{Bytes, Clip, Error, Media, MediaId, Segment, TokenCount, VideoSampling, is_container};
use sublet_llama::{PictureSize, Prepared, Preprocessor};
use sublet_readers::Cache;
use tokio::sync::{Semaphore, watch};
use tracing::{Span, info_span};

use self::plan::Plan;
use self::track::{FORMATS, Track};
use crate::inputs::{LAYOUT_CACHE, refusal, size_of_layout};
use crate::{Limits, decode, reader, sound};

/// Frames wait here to be encoded. It has room for those of the largest budget, or each clip would decode them all.
const FRAME_CACHE: Bytes = Bytes::mib(512);
/// Videos have turns of their own, so that no picture waits for a long one.
const AT_ONCE: usize = 2;

pub(crate) struct Videos {
    preprocessor: Preprocessor,
    /// None if the mmproj has no vision encoder.
    largest_piece: Option<TokenCount>,
    max_pixels: u64,
    /// Each clip's, or the cause of the failure, for the videos whose decoding has ended.
    layouts: Cache<Result<Vec<Vec<Segment>>, Error>>,
    decodings: Cache<Arc<Decoding>>,
    probes: Arc<Semaphore>,
    decoders: Arc<Semaphore>,
}

struct Decoding {
    plan: Plan,
    progress: watch::Sender<Progress>,
    /// How many clips have been encoded. After the last, the frames are freed.
    encoded: AtomicUsize,
}

#[derive(Default)]
struct Progress {
    frames: Vec<bytes::Bytes>,
    end: Option<Result<(), Error>>,
}

/// The pixels of one clip.
pub(crate) struct Frames {
    preprocessor: Preprocessor,
    size: PictureSize,
    pictures: Vec<Vec<bytes::Bytes>>,
    batch: usize,
}

/// Whether a file that was sent as a video may be one. If it is a picture or a sound instead, it is shown as that.
pub(crate) fn is_video(file: &[u8]) -> Result<bool, Error> {
    match () {
        () if decode::is_picture(file) => Ok(file.starts_with(b"GIF8")),
        () if is_container(file) => Ok(true),
        () if sound::format_of(file).is_some() => Ok(false),
        () if file.is_empty() => Err(Error::Invalid(format!("the video is empty; send {FORMATS}"))),
        () => Err(Error::Invalid(format!("the video is in no known format; send {FORMATS}"))),
    }
}

fn id_of(file: &[u8], sampling: VideoSampling) -> MediaId {
    let VideoSampling { fps, max_tokens, timestamp_interval } = sampling;
    let settings = [fps.to_bits(), max_tokens.0.into(), timestamp_interval.as_millis() as u64].map(u64::to_le_bytes);
    MediaId(
        blake3::Hasher::new_derive_key("sublet video").update(settings.as_flattened()).update(file).finalize().into(),
    )
}

fn id_of_clip(clip: Clip) -> MediaId {
    MediaId(blake3::keyed_hash(&clip.video.0, &clip.index.to_le_bytes()).into())
}

impl Videos {
    pub(crate) fn new(preprocessor: Preprocessor, largest_piece: Option<TokenCount>, limits: Limits) -> Self {
        Self {
            preprocessor,
            largest_piece,
            max_pixels: limits.pixels,
            layouts: Cache::new(LAYOUT_CACHE.min(limits.embedding_cache)),
            decodings: Cache::new(FRAME_CACHE),
            probes: Arc::new(Semaphore::new(AT_ONCE)),
            decoders: Arc::new(Semaphore::new(AT_ONCE)),
        }
    }

    /// A video's clips, without its file. They come as soon as its first frame is decoded, or with `whole`, its last.
    /// A file without a video track has none.
    pub(crate) async fn clips(
        self: &Arc<Self>,
        file: bytes::Bytes,
        sampling: VideoSampling,
        whole: bool,
    ) -> Result<Vec<Media>, Error> {
        let video = id_of(&file, sampling);
        // A failure can take a minute, so a history does not repeat it in every turn. Only a new message tries again.
        let known = self.layouts.get(video).filter(|known| whole || known.is_ok());
        Span::current().record("cached", known.is_some());
        let layouts = match known {
            Some(layouts) => layouts?,
            None => {
                let Some(decoding) = self.decoding(video, file, sampling).await? else {
                    self.layouts.insert(video, Ok(Vec::new()), Bytes(0));
                    return Ok(Vec::new());
                };
                decoding.frames_until(if whole { usize::MAX } else { 0 }).await?;
                decoding.layouts()
            }
        };
        let medium = |(index, layout)| {
            let clip = Clip { video, sampling, index };
            Media { id: id_of_clip(clip), layout, data: bytes::Bytes::new(), clip: Some(clip) }
        };
        Ok((0..).zip(layouts).map(medium).collect())
    }

    /// Waits for a clip's frames. `None` if `file` is empty and they are not kept.
    pub(crate) async fn frames(
        self: &Arc<Self>,
        id: MediaId,
        clip: Clip,
        file: bytes::Bytes,
    ) -> Result<Option<Frames>, Error> {
        let foreign = || Error::Invalid("the file does not match its id".into());
        let decoding = match self.decodings.get(clip.video) {
            Some(decoding) if file.is_empty() => decoding,
            None if file.is_empty() => return Ok(None),
            _ if id_of(&file, clip.sampling) != clip.video => return Err(foreign()),
            _ => self.decoding(clip.video, file, clip.sampling).await?.ok_or_else(foreign)?,
        };
        let Plan { size, clips, batch, .. } = &decoding.plan;
        let pictures = &clips.get(clip.index as usize).filter(|_| id == id_of_clip(clip)).ok_or_else(foreign)?.pictures;
        let last = pictures.iter().flatten().max().map_or(0, |&last| last);
        // One frame more, so that the last clip waits for the end, and for the layouts to be kept.
        let frames = decoding.frames_until(last + 1).await?;
        let pictures = pictures.iter().map(|places| places.iter().map(|&place| frames[place].clone()).collect());
        let preprocessor = self.preprocessor.clone();
        Ok(Some(Frames { preprocessor, size: *size, pictures: pictures.collect(), batch: *batch }))
    }

    /// Notes that a clip has been encoded.
    pub(crate) fn forget(&self, clip: Clip) {
        let is_done = |it: Arc<Decoding>| it.encoded.fetch_add(1, Ordering::Relaxed) + 1 >= it.plan.clips.len();
        if self.decodings.get(clip.video).is_some_and(is_done) {
            self.decodings.remove(clip.video);
        }
    }

    /// The decoding that is under way or has ended well, or else a new one. `None` without a video track.
    async fn decoding(
        self: &Arc<Self>,
        id: MediaId,
        file: bytes::Bytes,
        sampling: VideoSampling,
    ) -> Result<Option<Arc<Decoding>>, Error> {
        let usable = || self.decodings.get(id).filter(|it| !matches!(it.progress.borrow().end, Some(Err(_))));
        if let Some(decoding) = usable() {
            return Ok(Some(decoding));
        }
        let Some((track, plan)) = self.plan(file.clone(), sampling).await? else { return Ok(None) };
        let turn = Arc::clone(&self.decoders).acquire_owned().await;
        if let Some(decoding) = usable() {
            return Ok(Some(decoding));
        }
        let (frames, size) = (plan.stamps.len() as i64, Bytes::of(plan.stamps.len() * plan.frame_bytes()));
        let decoding = Arc::new(Decoding { plan, progress: watch::Sender::default(), encoded: AtomicUsize::new(0) });
        self.decodings.insert(id, Arc::clone(&decoding), size);
        let (videos, shared, span) = (Arc::clone(self), Arc::clone(&decoding), info_span!("video.decode", frames));
        tokio::spawn(async move {
            let filling = Arc::clone(&shared);
            let decode = move || {
                let add = |frame| filling.progress.send_modify(|progress| progress.frames.push(frame));
                span.in_scope(|| frames::decode(&file, &track, &filling.plan, add))
            };
            let end = tokio::task::spawn_blocking(decode).await.unwrap_or_else(|_| Err(reader::damaged()));
            match &end {
                Ok(()) => {
                    let layouts = shared.layouts();
                    let size = layouts.iter().map(|layout| size_of_layout(layout)).sum();
                    videos.layouts.insert(id, Ok(layouts), Bytes::of(size));
                }
                Err(error @ Error::Invalid(cause)) => {
                    videos.layouts.insert(id, Err(error.clone()), Bytes::of(cause.len()));
                }
                Err(_) => {}
            }
            shared.progress.send_modify(|progress| progress.end = Some(end));
            drop(turn);
        });
        Ok(Some(decoding))
    }

    async fn plan(&self, file: bytes::Bytes, sampling: VideoSampling) -> Result<Option<(Track, Plan)>, Error> {
        let blind = || Error::Invalid("this model's mmproj has no vision encoder, so it takes no video".into());
        let largest_piece = self.largest_piece.ok_or_else(blind)?;
        let (preprocessor, max_pixels) = (self.preprocessor.clone(), self.max_pixels);
        let turn = Arc::clone(&self.probes).acquire_owned().await;
        let work = move || {
            // The turn goes with the work, which runs on when its caller leaves.
            let _turn = turn;
            let Some(track) = Track::of(&file, max_pixels)? else { return Ok(None) };
            Plan::new(&track, sampling, &preprocessor, largest_piece).map(|plan| Some((track, plan)))
        };
        tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(reader::damaged()))
    }
}

impl Decoding {
    fn layouts(&self) -> Vec<Vec<Segment>> {
        self.plan.clips.iter().map(|clip| clip.layout.clone()).collect()
    }

    /// The frames so far, once they include the one at `place` or the decoding has ended.
    async fn frames_until(&self, place: usize) -> Result<Vec<bytes::Bytes>, Error> {
        let mut progress = self.progress.subscribe();
        let progress = progress.wait_for(|it| it.frames.len() > place || it.end.is_some()).await;
        let progress = progress.expect("the sender is a part of the decoding");
        progress.end.clone().unwrap_or(Ok(())).map(|()| progress.frames.clone())
    }
}

impl Frames {
    /// The mmproj's input for each lease.
    pub(crate) async fn batches(self) -> Result<Vec<Prepared>, Error> {
        let work = move || {
            let prepare = |pictures| self.preprocessor.prepare_frames(self.size, pictures).map_err(refusal);
            self.pictures.chunks(self.batch).map(prepare).collect()
        };
        tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(reader::damaged()))
    }
}
