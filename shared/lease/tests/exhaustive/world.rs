//! The real `Lease` among a decoder, two encoder processes, a clock and a network, any of which may move next.

use std::collections::VecDeque;
use std::time::Duration;

use sublet_lease::{Action, Epoch, Grant, Lease, Lessee, Limits, Tenant};

const TICK: Duration = Duration::from_secs(1);
const LIMITS: Limits =
    Limits { wait: Duration::from_secs(2), silence: Duration::from_secs(2), hold: Duration::from_secs(3) };
const END_OF_TIME: Duration = Duration::from_secs(3);
const MOST_STREAMS: usize = 2;

/// A mistake planted between the world and the state machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bug {
    TheDeadlineFreesTheArena,
    AClosedStreamFreesTheArena,
    AnyReleaseFreesTheArena,
    TheDecoderComputesUnnoted,
    NobodyIsKilled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Message {
    Ask,
    Heartbeat,
    Release,
}

/// One `Hold` call. Its messages keep their order, and may take any time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Stream {
    encoder: usize,
    to_decoder: VecDeque<Message>,
    to_encoder: Option<Grant>,
    epoch: Option<Epoch>,
    waiting_since: Option<Duration>,
    connected: bool,
}

/// A freeze needs no state: no process is ever made to move, so it may stand still for any time and then go on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Encoder {
    stream: Option<usize>,
    writing: bool,
    has_uploaded: bool,
    /// SIGKILL was sent. Until it is dead it may still write.
    killed: bool,
    dead: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    bug: Option<Bug>,
    lease: Lease,
    now: Duration,
    encoders: [Encoder; 2],
    streams: Vec<Stream>,
    decoder_writing: bool,
    last_grant: Option<Epoch>,
    /// Whose data the arena really holds.
    contents: Option<Tenant>,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Tick,
    DecoderStarts,
    DecoderStops,
    DecoderGrants,
    DecoderSeesDeath(usize),
    EncoderAsks(usize),
    EncoderHearsGrant(usize),
    EncoderBeats(usize),
    EncoderReleases(usize),
    EncoderDies(usize),
    MessageArrives(usize),
    ConnectionBreaks(usize),
}

fn lessee(encoder: usize) -> Lessee {
    Lessee(encoder as u64)
}

impl World {
    pub fn new(bug: Option<Bug>) -> Self {
        Self {
            bug,
            lease: Lease::new(LIMITS),
            now: Duration::ZERO,
            encoders: Default::default(),
            streams: Vec::new(),
            decoder_writing: false,
            last_grant: None,
            contents: None,
        }
    }

    /// Every step that can happen now, with the world that it leads to.
    pub fn successors(&self) -> impl Iterator<Item = (Step, Self)> {
        use Step::*;
        let of_encoders =
            [DecoderSeesDeath, EncoderAsks, EncoderHearsGrant, EncoderBeats, EncoderReleases, EncoderDies];
        [Tick, DecoderStarts, DecoderStops, DecoderGrants]
            .into_iter()
            .chain((0..self.encoders.len()).flat_map(move |encoder| of_encoders.map(|step| step(encoder))))
            .chain((0..self.streams.len()).flat_map(|stream| [MessageArrives(stream), ConnectionBreaks(stream)]))
            .filter_map(|step| {
                let mut next = self.clone();
                next.take(step).map(|()| (step, next))
            })
    }

    fn take(&mut self, step: Step) -> Option<()> {
        let only_if = |condition: bool| condition.then_some(());
        match step {
            Step::Tick => only_if(self.now < END_OF_TIME).map(|()| self.pass(TICK))?,
            Step::DecoderStarts => {
                match self.bug {
                    Some(Bug::TheDecoderComputesUnnoted) => only_if(self.lease.holder().is_none())?,
                    _ => self.lease.occupy(Tenant::Target).map(drop)?,
                }
                (self.decoder_writing, self.contents) = (true, Some(Tenant::Target));
            }
            Step::DecoderStops => self.decoder_writing = false,
            Step::DecoderGrants => {
                only_if(!self.decoder_writing)?;
                let grant = self.lease.grant(self.now)?;
                assert!(self.last_grant.replace(grant.epoch) < Some(grant.epoch), "grants follow the order of asking");
                let stream = self.streams.iter_mut().find(|stream| stream.epoch == Some(grant.epoch))?;
                (stream.to_encoder, stream.waiting_since) = (Some(grant), None);
            }
            Step::DecoderSeesDeath(encoder) => only_if(self.encoders[encoder].dead).map(|()| self.bury(encoder))?,
            Step::EncoderAsks(encoder) => {
                let process = &mut self.encoders[encoder];
                only_if(!process.dead && process.stream.is_none() && self.streams.len() < MOST_STREAMS)?;
                process.stream = Some(self.streams.len());
                let to_decoder = [Message::Ask].into();
                let stream =
                    Stream { encoder, to_decoder, to_encoder: None, epoch: None, waiting_since: None, connected: true };
                self.streams.push(stream);
            }
            Step::EncoderHearsGrant(encoder) => {
                let process = &mut self.encoders[encoder];
                let grant = self.streams[process.stream?].to_encoder.take()?;
                if !(grant.intact && process.has_uploaded) {
                    self.contents = Some(Tenant::Encoder(lessee(encoder)));
                }
                (process.writing, process.has_uploaded) = (true, true);
            }
            Step::EncoderBeats(encoder) => {
                let stream = &mut self.streams[self.encoders[encoder].stream?];
                only_if(stream.connected && stream.to_decoder.is_empty())?;
                stream.to_decoder.push_back(Message::Heartbeat);
            }
            Step::EncoderReleases(encoder) => {
                let process = &mut self.encoders[encoder];
                let stream = &mut self.streams[process.stream.take()?];
                // A grant that is withdrawn unheard leaves the encoder unsure of its weights.
                process.has_uploaded &= std::mem::take(&mut process.writing);
                stream.to_decoder.extend(stream.connected.then_some(Message::Release));
            }
            Step::EncoderDies(encoder) => self.encoders[encoder] = Encoder { dead: true, ..Encoder::default() },
            Step::MessageArrives(stream) => self.deliver(stream)?,
            Step::ConnectionBreaks(stream) => {
                let stream = &mut self.streams[stream];
                only_if(std::mem::take(&mut stream.connected))?;
                stream.to_decoder.clear();
                stream.waiting_since = None;
                match (stream.epoch, self.bug) {
                    (Some(epoch), Some(Bug::AClosedStreamFreesTheArena)) => self.lease.release(epoch),
                    (Some(epoch), _) => self.lease.disconnect(epoch),
                    (None, _) => {}
                }
            }
        }
        Some(())
    }

    fn deliver(&mut self, stream: usize) -> Option<()> {
        let stream = &mut self.streams[stream];
        match stream.to_decoder.pop_front()? {
            Message::Ask => {
                stream.epoch = Some(self.lease.ask(lessee(stream.encoder), self.now));
                stream.waiting_since = Some(self.now);
            }
            Message::Heartbeat => self.lease.heartbeat(stream.epoch?, self.now),
            Message::Release => {
                stream.waiting_since = None;
                self.lease.release(stream.epoch?);
                if let (Some(Bug::AnyReleaseFreesTheArena), Some(held)) = (self.bug, self.last_grant) {
                    self.lease.release(held);
                }
            }
        }
        Some(())
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        for action in self.lease.expire(self.now) {
            match (action, self.bug) {
                (Action::Refuse(epoch), _) => {
                    self.streams.iter_mut().filter(|s| s.epoch == Some(epoch)).for_each(|s| s.waiting_since = None);
                }
                (Action::Kill(_), Some(Bug::NobodyIsKilled)) => {}
                (Action::Kill(holder), Some(Bug::TheDeadlineFreesTheArena)) => self.lease.died(holder),
                (Action::Kill(holder), _) => self.encoders[holder.0 as usize].killed = true,
            }
        }
    }

    fn bury(&mut self, encoder: usize) {
        self.lease.died(lessee(encoder));
        self.streams.iter_mut().filter(|s| s.encoder == encoder).for_each(|s| s.waiting_since = None);
    }

    /// The first invariant that does not hold here.
    pub fn violation(&self) -> Option<&'static str> {
        let writers = || (0..self.encoders.len()).filter(|&encoder| self.encoders[encoder].writing);
        let overdue = |stream: &Stream| stream.waiting_since.is_some_and(|since| since + LIMITS.wait <= self.now);
        let invariants = [
            ("one tenant at a time", writers().count() + usize::from(self.decoder_writing) <= 1),
            (
                "a holder has its weights",
                writers().all(|encoder| self.contents == Some(Tenant::Encoder(lessee(encoder)))),
            ),
            ("a stale epoch does nothing", self.stale_epochs_do_nothing()),
            ("every request is answered in time", !self.streams.iter().any(overdue)),
            ("the decoder gets the arena back", self.decoder_recovers_alone()),
            ("a waiting encoder gets the free arena", self.waiting_encoder_is_served()),
        ];
        invariants.into_iter().find(|(_, holds)| !holds).map(|(name, _)| name)
    }

    fn stale_epochs_do_nothing(&self) -> bool {
        let held = self.lease.holder().and(self.last_grant);
        let mut lease = self.lease.clone();
        for stream in self.streams.iter().filter(|stream| stream.waiting_since.is_none() && stream.epoch != held) {
            if let Some(epoch) = stream.epoch {
                lease.heartbeat(epoch, self.now + TICK);
                lease.disconnect(epoch);
                lease.release(epoch);
            }
        }
        lease == self.lease
    }

    /// Needs only time to pass and SIGKILL to work, even if the holder's heartbeats go on.
    fn decoder_recovers_alone(&self) -> bool {
        let mut world = self.clone();
        if let Some(epoch) = world.last_grant {
            world.lease.heartbeat(epoch, world.now + LIMITS.hold);
        }
        world.pass(LIMITS.hold);
        for encoder in 0..world.encoders.len() {
            if world.encoders[encoder].killed || world.encoders[encoder].dead {
                world.bury(encoder);
            }
        }
        world.lease.occupy(Tenant::Target).is_some()
    }

    fn waiting_encoder_is_served(&self) -> bool {
        let oldest = self.streams.iter().filter(|stream| stream.waiting_since.is_some()).filter_map(|s| s.epoch).min();
        self.lease.holder().is_some() || self.lease.clone().grant(self.now).map(|grant| grant.epoch) == oldest
    }
}
