//! The messages of `filer_pb` that this client uses. Only the field numbers have to match.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

// An update replaces the whole entry, so these four declare every field, also those of later releases.
#[derive(Clone, Message)]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bool, tag = "2")]
    pub is_directory: bool,
    #[prost(message, repeated, tag = "3")]
    pub chunks: Vec<Chunk>,
    #[prost(message, required, tag = "4")]
    pub attributes: Attributes,
    #[prost(btree_map = "string, bytes", tag = "5")]
    pub extended: BTreeMap<String, Vec<u8>>,
    #[prost(bytes, tag = "7")]
    pub hard_link_id: Vec<u8>,
    #[prost(int32, tag = "8")]
    pub hard_link_counter: i32,
    #[prost(bytes = "bytes", tag = "9")]
    pub content: Bytes,
    #[prost(bytes, optional, tag = "10")]
    pub remote_entry: Option<Vec<u8>>,
    #[prost(int64, tag = "11")]
    pub quota: i64,
    #[prost(int64, tag = "12")]
    pub worm_enforced_at_ts_ns: i64,
}

#[derive(Clone, Message)]
pub struct Attributes {
    #[prost(uint64, tag = "1")]
    pub file_size: u64,
    #[prost(int64, tag = "2")]
    pub mtime: i64,
    #[prost(uint32, tag = "3")]
    pub file_mode: u32,
    #[prost(uint32, tag = "4")]
    pub uid: u32,
    #[prost(uint32, tag = "5")]
    pub gid: u32,
    #[prost(int64, tag = "6")]
    pub crtime: i64,
    #[prost(string, tag = "7")]
    pub mime: String,
    #[prost(int32, tag = "10")]
    pub ttl_sec: i32,
    #[prost(string, tag = "11")]
    pub user_name: String,
    #[prost(string, repeated, tag = "12")]
    pub group_name: Vec<String>,
    #[prost(string, tag = "13")]
    pub symlink_target: String,
    #[prost(bytes, tag = "14")]
    pub md5: Vec<u8>,
    #[prost(uint32, tag = "16")]
    pub rdev: u32,
    #[prost(uint64, tag = "17")]
    pub inode: u64,
    #[prost(int64, tag = "18")]
    pub ctime: i64,
    #[prost(int32, tag = "19")]
    pub mtime_ns: i32,
    #[prost(int32, tag = "20")]
    pub ctime_ns: i32,
    #[prost(int32, tag = "21")]
    pub crtime_ns: i32,
    #[prost(int64, tag = "22")]
    pub atime: i64,
    #[prost(int32, tag = "23")]
    pub atime_ns: i32,
}

#[derive(Clone, Message)]
pub struct Chunk {
    #[prost(string, tag = "1")]
    pub file_id: String,
    #[prost(int64, tag = "2")]
    pub offset: i64,
    #[prost(uint64, tag = "3")]
    pub size: u64,
    #[prost(int64, tag = "4")]
    pub modified_ts_ns: i64,
    #[prost(string, tag = "5")]
    pub e_tag: String,
    #[prost(string, tag = "6")]
    pub source_file_id: String,
    #[prost(message, optional, tag = "7")]
    pub fid: Option<Fid>,
    #[prost(message, optional, tag = "8")]
    pub source_fid: Option<Fid>,
    #[prost(bytes, tag = "9")]
    pub cipher_key: Vec<u8>,
    #[prost(bool, tag = "10")]
    pub is_compressed: bool,
    #[prost(bool, tag = "11")]
    pub is_chunk_manifest: bool,
    #[prost(int32, tag = "12")]
    pub sse_type: i32,
    #[prost(bytes, tag = "13")]
    pub sse_metadata: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct Fid {
    #[prost(uint32, tag = "1")]
    pub volume: u32,
    #[prost(uint64, tag = "2")]
    pub key: u64,
    #[prost(fixed32, tag = "3")]
    pub cookie: u32,
}

#[derive(Clone, Message)]
pub struct Manifest {
    #[prost(message, repeated, tag = "1")]
    pub chunks: Vec<Chunk>,
}

#[derive(Clone, Message)]
pub struct LookupRequest {
    #[prost(string, tag = "1")]
    pub directory: String,
    #[prost(string, tag = "2")]
    pub name: String,
}

#[derive(Clone, Message)]
pub struct Found {
    #[prost(message, optional, tag = "1")]
    pub entry: Option<Entry>,
}

#[derive(Clone, Message)]
pub struct ListRequest {
    #[prost(string, tag = "1")]
    pub directory: String,
    #[prost(string, tag = "3")]
    pub after: String,
    #[prost(uint32, tag = "5")]
    pub limit: u32,
}

#[derive(Clone, Message)]
pub struct CreateRequest {
    #[prost(string, tag = "1")]
    pub directory: String,
    #[prost(message, required, tag = "2")]
    pub entry: Entry,
    #[prost(bool, tag = "3")]
    pub o_excl: bool,
    #[prost(int32, repeated, tag = "5")]
    pub signatures: Vec<i32>,
    #[prost(bool, tag = "6")]
    pub skip_check_parent_directory: bool,
}

#[derive(Clone, Message)]
pub struct Outcome {
    #[prost(string, tag = "1")]
    pub error: String,
    #[prost(message, optional, tag = "2")]
    pub event: Option<Event>,
    #[prost(int32, tag = "3")]
    pub error_code: i32,
}

#[derive(Clone, Message)]
pub struct UpdateRequest {
    #[prost(string, tag = "1")]
    pub directory: String,
    #[prost(message, required, tag = "2")]
    pub entry: Entry,
    #[prost(int32, repeated, tag = "4")]
    pub signatures: Vec<i32>,
    #[prost(btree_map = "string, bytes", tag = "5")]
    pub expected_extended: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone, Message)]
pub struct Updated {
    #[prost(message, optional, tag = "1")]
    pub event: Option<Event>,
}

#[derive(Clone, Message)]
pub struct DeleteRequest {
    #[prost(string, tag = "1")]
    pub directory: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(bool, tag = "4")]
    pub is_delete_data: bool,
    #[prost(int32, repeated, tag = "8")]
    pub signatures: Vec<i32>,
}

#[derive(Clone, Message)]
pub struct MutateRequest {
    #[prost(oneof = "Mutation", tags = "2, 4")]
    pub mutation: Option<Mutation>,
}

#[derive(Clone, prost::Oneof)]
pub enum Mutation {
    #[prost(message, tag = "2")]
    Create(Box<CreateRequest>),
    #[prost(message, tag = "4")]
    Delete(DeleteRequest),
}

#[derive(Clone, Message)]
pub struct Mutated {
    #[prost(message, optional, tag = "3")]
    pub created: Option<Outcome>,
    #[prost(message, optional, tag = "5")]
    pub deleted: Option<Outcome>,
    #[prost(string, tag = "7")]
    pub error: String,
}

#[derive(Clone, Message)]
pub struct RenameRequest {
    #[prost(string, tag = "1")]
    pub old_directory: String,
    #[prost(string, tag = "2")]
    pub old_name: String,
    #[prost(string, tag = "3")]
    pub new_directory: String,
    #[prost(string, tag = "4")]
    pub new_name: String,
    #[prost(int32, repeated, tag = "5")]
    pub signatures: Vec<i32>,
}

#[derive(Clone, Message)]
pub struct AssignRequest {
    #[prost(int32, tag = "1")]
    pub count: i32,
    #[prost(string, tag = "6")]
    pub path: String,
}

#[derive(Clone, Message)]
pub struct Assigned {
    #[prost(string, tag = "1")]
    pub file_id: String,
    #[prost(int32, tag = "4")]
    pub count: i32,
    #[prost(string, tag = "5")]
    pub auth: String,
    #[prost(string, tag = "8")]
    pub error: String,
    #[prost(message, required, tag = "9")]
    pub location: Server,
}

#[derive(Clone, Message)]
pub struct VolumeRequest {
    #[prost(string, repeated, tag = "1")]
    pub volume_ids: Vec<String>,
}

#[derive(Clone, Message)]
pub struct Volumes {
    #[prost(btree_map = "string, message", tag = "1")]
    pub servers: BTreeMap<String, Servers>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Servers {
    #[prost(message, repeated, tag = "1")]
    pub servers: Vec<Server>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Server {
    #[prost(string, tag = "1")]
    pub url: String,
}

#[derive(Clone, Message)]
pub struct SubscribeRequest {
    #[prost(string, tag = "1")]
    pub client_name: String,
    #[prost(string, tag = "2")]
    pub path_prefix: String,
    #[prost(int64, tag = "3")]
    pub since_ns: i64,
    #[prost(int32, tag = "4")]
    pub signature: i32,
    #[prost(int32, tag = "7")]
    pub client_id: i32,
    #[prost(int32, tag = "9")]
    pub client_epoch: i32,
}

#[derive(Clone, Message)]
pub struct Event {
    #[prost(string, tag = "1")]
    pub directory: String,
    #[prost(message, required, tag = "2")]
    pub change: Change,
    #[prost(int64, tag = "3")]
    pub ts_ns: i64,
}

#[derive(Clone, Message)]
pub struct Change {
    #[prost(message, optional, tag = "1")]
    pub old_entry: Option<Entry>,
    #[prost(message, optional, tag = "2")]
    pub new_entry: Option<Entry>,
    #[prost(string, tag = "4")]
    pub new_parent_path: String,
}

#[derive(Clone, Message)]
pub struct StatisticsRequest {
    #[prost(string, tag = "2")]
    pub collection: String,
}

#[derive(Clone, Message)]
pub struct Statistics {
    #[prost(uint64, tag = "4")]
    pub total_size: u64,
    #[prost(uint64, tag = "5")]
    pub used_size: u64,
    #[prost(uint64, tag = "6")]
    pub file_count: u64,
}

#[derive(Clone, Message)]
pub struct Configuration {
    #[prost(string, tag = "5")]
    pub dir_buckets: String,
    #[prost(bool, tag = "7")]
    pub cipher: bool,
}

#[derive(Clone, Message)]
pub struct Pong {
    #[prost(int64, tag = "1")]
    pub time_ns: i64,
}

#[derive(Clone, Message)]
pub struct LeaseRequest {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(int64, tag = "2")]
    pub seconds: i64,
    #[prost(string, tag = "3")]
    pub token: String,
    #[prost(string, tag = "5")]
    pub owner: String,
}

#[derive(Clone, Message)]
pub struct Leased {
    #[prost(string, tag = "1")]
    pub token: String,
    #[prost(string, tag = "4")]
    pub error: String,
}

#[derive(Clone, Message)]
pub struct UnleaseRequest {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub token: String,
}

#[derive(Clone, Message)]
pub struct KeyValue {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub value: Vec<u8>,
}

#[derive(Clone, Message)]
pub struct Value {
    #[prost(bytes, tag = "1")]
    pub value: Vec<u8>,
    #[prost(string, tag = "2")]
    pub error: String,
}
