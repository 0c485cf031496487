//! Takes the gateway's orders, and carries out what the policy decides.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::future::ready;
use std::rc::Rc;

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use sublet_domain::{Bytes, Error};
use sublet_gateway::{Listing, Order, Presence, Purpose, Reply, Served, Switchboard};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::catalog::Catalog;
use super::instance::{Instance, Step, Work};
use super::policy::{Action, Phase, Policy, Ticket};
use super::room::Needs;
use crate::flags::{Flags, WantedDevice};
use crate::supervisor::HostCache;

/// Two CUDA contexts, and the tensors of the self-check.
const PLANNING_ON_GPU: Bytes = Bytes::mib(1536);
/// So many stopped models keep their conversations, each in up to `--cache-ram` of host memory.
const MOST_KEPT: usize = 2;

enum Event {
    Step(String, Step),
    Left(Ticket),
}

pub struct Driver<'a> {
    flags: &'a Flags,
    words: &'a [OsString],
    catalog: Catalog,
    switchboard: Switchboard,
    policy: Policy,
    instances: BTreeMap<String, Instance>,
    /// The conversations of stopped models, the latest last.
    kept: Vec<(String, Rc<HostCache>)>,
    /// Why each model's last load has failed.
    failures: BTreeMap<String, String>,
    /// What was free with no model loaded, on the GPU and on the host.
    capacity: BTreeMap<bool, Bytes>,
    /// A ticket that is not here is an order to load.
    replies: BTreeMap<Ticket, Reply<Served>>,
    last_ticket: Ticket,
    work: FuturesUnordered<LocalBoxFuture<'static, Event>>,
}

impl<'a> Driver<'a> {
    pub fn new(flags: &'a Flags, words: &'a [OsString], catalog: Catalog, switchboard: Switchboard) -> Self {
        let most_loaded = Some(flags.models.models_max).filter(|&most| most > 0).unwrap_or(usize::MAX);
        Self {
            flags,
            words,
            catalog,
            switchboard,
            policy: Policy::new(most_loaded),
            instances: BTreeMap::new(),
            kept: Vec::new(),
            failures: BTreeMap::new(),
            capacity: BTreeMap::new(),
            replies: BTreeMap::new(),
            last_ticket: 0,
            work: FuturesUnordered::new(),
        }
    }

    pub async fn run(mut self, mut orders: mpsc::Receiver<Order>, stop: &CancellationToken) {
        let first = self.catalog.0.iter().filter(|(_, entry)| entry.loads_at_start).map(|(name, _)| name.clone());
        Vec::from_iter(first).iter().for_each(|name| _ = self.enqueue(name, true));
        loop {
            self.act();
            tokio::select! {
                () = stop.cancelled() => break,
                Some(order) = orders.recv() => self.take(order).await,
                Some(event) = self.work.next() => match event {
                    Event::Step(name, step) => self.record(name, step),
                    Event::Left(ticket) => {
                        self.policy.leave(ticket);
                        self.replies.remove(&ticket);
                    }
                },
            }
        }
        self.instances.retain(|_, instance| {
            instance.host_cache.iter().for_each(|conversations| conversations.close());
            instance.stop.cancel();
            instance.served.is_some()
        });
        while !self.instances.is_empty() {
            if let Some(Event::Step(name, Step::Ended(_))) = self.work.next().await {
                self.instances.remove(&name);
            }
        }
    }

    async fn take(&mut self, order: Order) {
        match order {
            Order::Use { model, purpose, may_load, reply, ended } => match self.resolve(&model) {
                Err(error) => _ = reply.send(Err(error)),
                // Polls neither wait for a turn nor keep a model in its place.
                Ok(name) if purpose == Purpose::Lookup && self.policy.phase(&name) == Phase::Loaded => {
                    _ = reply.send(self.served(&name));
                }
                Ok(name)
                    if self.policy.waiting() >= self.flags.serving.max_queue as usize && !self.is_loaded(&name) =>
                {
                    _ = reply.send(Err(Error::Busy("too many requests wait for their models".into())));
                }
                Ok(name) => {
                    let ticket = self.enqueue(&name, may_load);
                    self.replies.insert(ticket, reply);
                    self.work.push(ended.map(move |_| Event::Left(ticket)).boxed_local());
                }
            },
            Order::Load { model, reply } => _ = reply.send(self.load(&model)),
            Order::Unload { model, reply } => _ = reply.send(self.unload(&model)),
            Order::List { reload, reply } => {
                let reloaded = if reload { self.reload().await } else { Ok(()) };
                _ = reply.send(reloaded.map(|()| self.list()));
            }
        }
    }

    fn resolve(&self, model: &str) -> Result<String, Error> {
        self.catalog.resolve(model).cloned().ok_or_else(|| {
            let shown = self.catalog.0.iter().filter(|(_, entry)| !entry.is_hidden);
            let known = Vec::from_iter(shown.map(|(name, _)| name.as_str())).join(", ");
            let problem = match model {
                "" => "model name is missing from the request".into(),
                _ => format!("model '{model:.200}' not found"),
            };
            Error::Invalid(format!("{problem}; this server has: {}", if known.is_empty() { "none" } else { &known }))
        })
    }

    fn enqueue(&mut self, name: &str, may_load: bool) -> Ticket {
        self.last_ticket += 1;
        self.policy.arrive(self.last_ticket, name, may_load);
        self.last_ticket
    }

    fn load(&mut self, model: &str) -> Result<(), Error> {
        let name = self.resolve(model)?;
        if self.policy.is_running(&name) {
            return Err(Error::Invalid("model is already running".into()));
        }
        self.enqueue(&name, true);
        Ok(())
    }

    fn unload(&mut self, model: &str) -> Result<(), Error> {
        let name = self.resolve(model)?;
        if !self.policy.is_running(&name) {
            return Err(Error::Invalid("model is not running".into()));
        }
        // An order to load it must not go on to cost other models their place.
        let orders = self.policy.waiting_for(&name).into_iter().filter(|ticket| !self.replies.contains_key(ticket));
        orders.for_each(|ticket| self.policy.leave(ticket));
        if self.policy.is_running(&name) {
            self.policy.dismiss(&name);
        }
        Ok(())
    }

    async fn reload(&mut self) -> Result<(), Error> {
        let (flags, words) = (self.flags.clone(), self.words.to_vec());
        let read = spawn_blocking(move || Catalog::read(&flags, &words).map_err(|error| error.to_string())).await;
        let catalog = read.unwrap_or_else(|error| Err(error.to_string())).map_err(Error::Internal)?;
        for (name, old) in &self.catalog.0 {
            if catalog.0.get(name).is_none_or(|new| new.words != old.words) {
                self.policy.dismiss(name);
                self.failures.remove(name);
            }
        }
        self.catalog = catalog;
        Ok(())
    }

    fn list(&self) -> Vec<Listing> {
        let listings = self.catalog.0.iter().map(|(name, entry)| Listing {
            name: name.clone(),
            aliases: entry.aliases.clone(),
            source: entry.source,
            path: entry.path.clone(),
            has_mmproj: entry.has_mmproj,
            is_hidden: entry.is_hidden,
            arguments: entry.own.without_secrets(),
            presence: match self.served(name) {
                Ok(served) if self.is_loaded(name) => Presence::Loaded(served),
                _ if self.policy.is_running(name) => Presence::Loading,
                _ => self
                    .failures
                    .get(name)
                    .or(entry.problem.as_ref())
                    .cloned()
                    .map_or(Presence::Unloaded, Presence::Failed),
            },
        });
        listings.collect()
    }

    fn is_loaded(&self, name: &str) -> bool {
        self.policy.phase(name) == Phase::Loaded
    }

    fn served(&self, name: &str) -> Result<Served, Error> {
        self.instances.get(name).and_then(|instance| instance.served.clone()).ok_or_else(not_loaded)
    }

    fn act(&mut self) {
        // An order to load leaves as soon as it is admitted, which may free its model for the next.
        while let actions @ [_, ..] = &self.policy.decide()[..] {
            actions.iter().for_each(|action| self.carry_out(action));
        }
        // A model that is on its way back does not count.
        let is_stopped = |name: &str| !self.policy.is_running(name);
        let excess = self.kept.iter().filter(|(name, _)| is_stopped(name)).count().saturating_sub(MOST_KEPT);
        self.kept.extract_if(.., |(name, _)| is_stopped(name)).take(excess).for_each(drop);
    }

    fn carry_out(&mut self, action: &Action) {
        match action {
            Action::Admit(ticket, name) => match self.replies.remove(ticket) {
                Some(reply) => _ = reply.send(self.served(name)),
                None => self.policy.leave(*ticket),
            },
            Action::Refuse(ticket) => self.refuse(*ticket, not_loaded()),
            Action::Fetch(name) => {
                tracing::info!("loading the model {name:?}");
                self.failures.remove(name);
                let entry = self.catalog.0.get(name).ok_or_else(|| "it is no longer on offer".to_owned());
                let fetch = entry.and_then(|entry| Ok(Instance::fetch(entry.flags()?, entry.words.0.clone())));
                self.begin(name, [fetch.unwrap_or_else(|problem| ready(Step::Ended(Some(problem))).boxed_local())]);
            }
            Action::Plan(name) => {
                // Each model is planned as if it were alone, so that its sizes do not follow the order of requests.
                let on_gpu = self.uses_gpu(&self.instances[name]);
                let free = self.capacity.get(&on_gpu).copied().filter(|_| !self.policy.is_vacant(on_gpu));
                self.instance(name).settings.assumed_free = free;
                self.begin(name, [self.instances[name].plan()]);
            }
            Action::Start(name) => self.start(name),
            Action::Stop(name) => {
                tracing::info!("stopping the model {name:?}");
                self.instances[name].stop.cancel();
            }
        }
    }

    fn start(&mut self, name: &str) {
        let aliases = self.catalog.0.get(name).map(|entry| entry.aliases.clone()).unwrap_or_default();
        let (names, switchboard) = ([vec![name.to_owned()], aliases].concat(), self.switchboard.clone());
        let conversations = self.kept.extract_if(.., |(owner, _)| owner == name).last();
        let instance = self.instance(name);
        instance.host_cache = conversations.map(|(_, conversations)| conversations);
        match instance.start(names, &switchboard) {
            Ok(work) => self.begin(name, work),
            Err(error) => self.begin(name, [ready(Step::failed(error)).boxed_local()]),
        }
    }

    fn record(&mut self, name: String, step: Step) {
        match step {
            Step::Fetched(instance) => {
                let on_gpu = self.uses_gpu(&instance);
                let budget = self.capacity.get(&on_gpu).copied().unwrap_or(Bytes(u64::MAX));
                let memory = if on_gpu { PLANNING_ON_GPU } else { Bytes(0) };
                self.policy.set_needs(&name, Needs { on_gpu, memory, budget });
                self.policy.reach(&name, Phase::Fetched);
                self.instances.insert(name, *instance);
            }
            Step::Planned(planned) => {
                let plan = &planned.plan;
                let (on_gpu, budget) = (plan.card.is_some(), plan.free.saturating_sub(plan.spare));
                if self.policy.is_vacant(on_gpu) && self.instances[&name].settings.assumed_free.is_none() {
                    self.capacity.insert(on_gpu, plan.available);
                }
                self.policy.set_needs(&name, Needs { on_gpu, memory: plan.usage.total, budget });
                self.policy.reach(&name, Phase::Planned);
                self.instance(&name).planned = Some(*planned);
            }
            // It may have failed just after it was healthy.
            Step::Loaded if self.policy.phase(&name) == Phase::Loading => {
                tracing::info!("the model {name:?} is loaded");
                self.policy.reach(&name, Phase::Loaded);
            }
            Step::Ended(problem) => {
                let conversations = self.instances.remove(&name).and_then(|instance| instance.host_cache);
                self.kept.extend(conversations.map(|conversations| (name.clone(), conversations)));
                self.policy.reach(&name, Phase::Off);
                problem.into_iter().for_each(|problem| self.fail(&name, problem));
            }
            Step::Loaded | Step::Overtaken => {}
        }
    }

    fn fail(&mut self, name: &str, problem: String) {
        let message = format!("the model {name:?} failed to load: {problem}");
        tracing::error!("{message}");
        self.policy.give_up(name).into_iter().for_each(|ticket| self.refuse(ticket, Error::Internal(message.clone())));
        self.failures.insert(name.into(), problem);
    }

    fn refuse(&mut self, ticket: Ticket, error: Error) {
        self.replies.remove(&ticket).into_iter().for_each(|reply| _ = reply.send(Err(error.clone())));
    }

    /// No GPU is known of until a plan has found one.
    fn uses_gpu(&self, instance: &Instance) -> bool {
        instance.settings.flags.compute.device() != WantedDevice::Cpu && self.capacity.contains_key(&true)
    }

    fn instance(&mut self, name: &str) -> &mut Instance {
        self.instances.get_mut(name).expect("a model has an instance from its fetch to its end")
    }

    fn begin<const N: usize>(&self, name: &str, work: [Work; N]) {
        for work in work {
            let name = name.to_owned();
            self.work.push(work.map(|step| Event::Step(name, step)).boxed_local());
        }
    }
}

fn not_loaded() -> Error {
    Error::Invalid("model is not loaded".into())
}
