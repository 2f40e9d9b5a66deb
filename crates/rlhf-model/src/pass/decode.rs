//! The operations of one decoding step: each row's last token goes through the blocks, its keys and values into the
//! cache, and its next token is drawn. They compute what a pass over a pack does, in buffers that stay in place.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_kernels::{CacheQkv, Op, Qkv, Rotation};

use crate::arch::builder::Training;
use crate::arch::config::Config;
use crate::layers::{Adapter, Embedding, FeedForward, Forward, Linear, Mixer, MlpSaved, Norm, Projection};
use crate::model::Model;

/// Flat, with room for the most rows. A step of fewer uses the start of each.
pub struct Buffers {
    /// The residual stream: a block's input, and its middle.
    stream: [Tensor; 2],
    normed: Tensor,
    /// The queries, keys and values; and later the gate and `up`.
    projected: Tensor,
    /// The rotated queries; and later the activations.
    operand: Tensor,
    attended: Tensor,
    low_rank: Tensor,
    angles: [Tensor; 2],
    pub logits: Tensor,
}

/// Of each row of `projected` and of `operand`.
fn shared_widths(Config { heads, intermediate, .. }: &Config) -> [usize; 2] {
    [heads.widths().iter().sum::<usize>().max(2 * intermediate), heads.query_width().max(*intermediate)]
}

impl Buffers {
    pub fn new(model: &Model, rows: usize) -> Result<Self> {
        let Config { hidden, heads, vocabulary, .. } = model.config;
        let zeros = |width: usize, dtype| Tensor::zeros(rows * width, dtype, model.kernels().device());
        let narrow = |width: usize| zeros(width, model.kernels().precision());
        let [projected, operand] = shared_widths(&model.config).map(narrow);
        Ok(Self {
            stream: [narrow(hidden)?, narrow(hidden)?],
            normed: narrow(hidden)?,
            projected: projected?,
            operand: operand?,
            attended: narrow(heads.query_width())?,
            low_rank: narrow(if let Training::Lora(lora) = &model.training { lora.rank } else { 1 })?,
            angles: [zeros(heads.size, DType::F32)?, zeros(heads.size, DType::F32)?],
            logits: zeros(vocabulary, DType::F32)?,
        })
    }

    /// In a precision of so many bytes.
    pub fn bytes_per_row(config: &Config, precision: usize) -> usize {
        let narrow = 3 * config.hidden + shared_widths(config).iter().sum::<usize>() + config.heads.query_width();
        narrow * precision + (2 * config.heads.size + config.vocabulary) * size_of::<f32>()
    }
}

/// Turns each part of the forward pass into operations.
pub struct DecodeStep<'a> {
    model: &'a Model,
    buffers: &'a Buffers,
    rows: usize,
    emit: &'a mut dyn FnMut(Op) -> Result<()>,
    rotation: Option<Rotation>,
    /// The last block's, which the next norm adds to save a launch.
    residual: Option<Tensor>,
}

impl<'a> DecodeStep<'a> {
    /// `emit` runs or keeps each operation. Its weights are whole at that time.
    pub fn run(
        model: &'a Model,
        buffers: &'a Buffers,
        rows: usize,
        emit: &'a mut dyn FnMut(Op) -> Result<()>,
    ) -> Result<()> {
        let mut step = Self { model, buffers, rows, emit, rotation: None, residual: None };
        let [_, features] = model.decoder.forward(&model.params, &mut step, |_, _| Ok(()))?;
        let logits = step.view(&buffers.logits, 0, model.config.vocabulary)?;
        step.linear(&model.decoder.head, &features, &logits)?;
        (step.emit)(Op::Sample { logits })
    }

    /// `[rows, width]`, after so many columns' worth of others.
    fn view(&self, buffer: &Tensor, after: usize, width: usize) -> Result<Tensor> {
        Ok(buffer.narrow(0, self.rows * after, self.rows * width)?.reshape((self.rows, width))?)
    }

    /// As [`Linear::forward`].
    fn linear(&mut self, linear: &Linear, x: &Tensor, y: &Tensor) -> Result<()> {
        let model = self.model;
        (self.emit)(Op::Matmul { c: y.clone(), a: x.clone(), b: linear.matrix(model.runtime())?.t()? })?;
        if let Some(bias) = linear.bias {
            (self.emit)(Op::Add { x: y.clone(), bias: model.params.tensor(bias) })?;
        }
        if let Some(Adapter { a, b, scale }) = linear.adapter {
            let low = self.view(&self.buffers.low_rank, 0, model.params.tensor(a).dim(0)?)?;
            (self.emit)(Op::Matmul { c: low.clone(), a: x.clone(), b: model.params.tensor(a).t()? })?;
            (self.emit)(Op::MatmulAdd { c: y.clone(), scale, a: low, b: model.params.tensor(b).t()? })?;
        }
        Ok(())
    }

    /// The results of layers with one input: from one product, if their weights lie together.
    fn project<const N: usize>(&mut self, linears: &[Linear], x: &Tensor, widths: [usize; N]) -> Result<[Tensor; N]> {
        let whole = self.view(&self.buffers.projected, 0, widths.iter().sum())?;
        let is_joint = match (linears, self.model.params.joint(linears[0].weight)) {
            ([only], _) => self.linear(only, x, &whole).map(|()| true)?,
            (_, Some(weight)) => {
                (self.emit)(Op::Matmul { c: whole.clone(), a: x.clone(), b: weight.t()? }).map(|()| true)?
            }
            _ => false,
        };
        let mut results = widths.map(|_| whole.clone());
        for (at, result) in results.iter_mut().enumerate() {
            let after = widths[..at].iter().sum();
            if is_joint {
                *result = whole.narrow(1, after, widths[at])?;
            } else {
                *result = self.view(&self.buffers.projected, after, widths[at])?;
                self.linear(&linears[at], x, result)?;
            }
        }
        Ok(results)
    }
}

impl Forward for DecodeStep<'_> {
    type Mixed = ();
    type Expanded = MlpSaved;

    fn embed(&mut self, embedding: &Embedding) -> Result<Tensor> {
        let Model { config, params, frequencies, .. } = self.model;
        let x = self.view(&self.buffers.stream[0], 0, config.hidden)?;
        let positions = embedding.positions.map(|table| params.tensor(table));
        (self.emit)(Op::Embed { x: x.clone(), table: params.tensor(embedding.tokens), positions })?;
        if let Some(rope) = frequencies.clone() {
            let [cos, sin] = self.buffers.angles.each_ref().map(|angles| self.view(angles, 0, config.heads.size / 2));
            let rotation = self.rotation.insert(Rotation { cos: cos?, sin: sin?, head_size: rope.head_size }).clone();
            (self.emit)(Op::Rotation { rotation, rope })?;
        }
        Ok(x)
    }

    fn norm(&mut self, norm: &Norm, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let (out, norm) = (self.view(&self.buffers.normed, 0, x.dim(1)?)?, norm.weights(self.model.runtime()));
        let residual = residual.cloned().or_else(|| self.residual.take());
        (self.emit)(Op::Norm { out: out.clone(), x: x.clone(), residual, norm }).map(|()| out)
    }

    fn mix(&mut self, layer: usize, Mixer::Attention(attention): &Mixer, x: Tensor) -> Result<(Tensor, ())> {
        let (rt, heads, mut biases) = (self.model.runtime(), self.model.config.heads, [None, None, None]);
        let mut projection = attention.projection.clone();
        if let Projection::Separate(linears) = &mut projection {
            // The cache's kernel adds a bias, unless an adapter's product must come after that.
            biases = linears.each_mut().map(|linear| linear.bias.take_if(|_| linear.adapter.is_none()));
        }
        let [query, key, value] = self.project(projection.linears(), &x, heads.widths())?;
        let write = CacheQkv {
            query: self.view(&self.buffers.operand, 0, heads.query_width())?,
            layer,
            projected: Qkv { query, key, value },
            biases: biases.map(|bias| bias.map(|bias| rt.tensor(bias))),
            head_norms: attention.head_norms.as_ref().map(|norms| norms.each_ref().map(|norm| norm.weights(rt))),
            rotation: self.rotation.clone(),
        };
        let (query, out) = (write.query.clone(), self.view(&self.buffers.attended, 0, heads.query_width())?);
        (self.emit)(Op::CacheQkv(write.into()))?;
        (self.emit)(Op::AttendPaged { out: out.clone(), query, layer })?;
        let middle = self.view(&self.buffers.stream[1], 0, x.dim(1)?)?;
        self.linear(&attention.output, &out, &middle).map(|()| (middle, ()))
    }

    fn select(&self, _: usize, x: &Tensor) -> Result<Tensor> {
        Ok(x.clone())
    }

    fn expand(&mut self, FeedForward::Dense(mlp): &FeedForward, x: &Tensor) -> Result<MlpSaved> {
        let (gate, width) = (mlp.gate.clone(), self.model.config.intermediate);
        match mlp.up.clone() {
            Some(up) => self.project(&[gate, up], x, [width; 2]).map(|[gate, up]| MlpSaved { gate, up: Some(up) }),
            None => self.project(&[gate], x, [width]).map(|[gate]| MlpSaved { gate, up: None }),
        }
    }

    fn contract(&mut self, FeedForward::Dense(mlp): &FeedForward, x: &MlpSaved, residual: &Tensor) -> Result<Tensor> {
        let out = self.view(&self.buffers.operand, 0, x.gate.dim(1)?)?;
        let (activation, result) = (mlp.activation, self.view(&self.buffers.stream[0], 0, residual.dim(1)?)?);
        (self.emit)(Op::Activate { activation, out: out.clone(), x: x.gate.clone(), up: x.up.clone() })?;
        self.residual = Some(residual.clone());
        self.linear(&mlp.down, &out, &result).map(|()| result)
    }
}
